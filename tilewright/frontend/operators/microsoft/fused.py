"""Activations, and products that are fused with a neighbouring operator."""

from tilewright.dialects.relax import shape_of
from tilewright.frontend.building.arguments import biased
from tilewright.frontend.building.delegation import posing_as
from tilewright.frontend.building.node import OPERATORS, Node, Value, operator
from tilewright.frontend.operators.math.linear import gemm, matmul
from tilewright.frontend.operators.nn.windows import conv

# The activations that get fused, each with the attributes that its parameters stand for.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Relu", "Sigmoid", "Tanh", "Softplus", "Softsign", "HardSwish"), ()),
    **dict.fromkeys(("LeakyRelu", "Elu", "ThresholdedRelu"), ("alpha",)),
    "HardSigmoid": ("alpha", "beta"),
    "Selu": ("alpha", "gamma"),
    "Clip": ("min", "max"),
}


@operator("com.microsoft.Gelu")
def gelu(n: Node, x: Value) -> Value:
    return n.apply("gelu", x)


@operator("com.microsoft.BiasGelu")
def bias_gelu(n: Node, x: Value, bias: Value) -> Value:
    return n.apply("gelu", biased(n, x, bias))


@operator("com.microsoft.FastGelu")
def fast_gelu(n: Node, x: Value, bias: Value | None = None) -> Value:
    return n.apply("gelu_tanh", biased(n, x, bias))


@operator("com.microsoft.QuickGelu")
def quick_gelu(n: Node, x: Value) -> Value:
    return n.apply("mul", x, n.apply("sigmoid", n.apply("mul", x, n.attr("alpha", 1.702))))


def _arranged(n: Node, x: Value, side: str) -> Value:
    """With `transBatch`, the rows are the first axis, and the batch axes follow it."""
    axes = list(range(len(shape_of(x))))
    if len(axes) > 2 and n.attr(f"transBatch{side}", 0):
        axes.insert(-1, axes.pop(0))
    if len(axes) > 1 and n.attr(f"trans{side}", 0):
        axes.insert(-1, axes.pop())
    return n.transpose(x, axes)


@operator("com.microsoft.FusedMatMul")
def fused_matmul(n: Node, a: Value, b: Value) -> Value:
    y = matmul(n, _arranged(n, a, "A"), _arranged(n, b, "B"))
    return y if (alpha := n.attr("alpha", 1.0)) == 1 else n.apply("mul", y, alpha)


def _activation(n: Node) -> str:
    return n.choice("activation", "Identity", *_ACTIVATIONS)


def _activated(n: Node, x: Value, parameters: dict[str, float | None]) -> Value:
    inner = posing_as(n, _activation(n), **{"alpha": None, "beta": None} | parameters)
    y = OPERATORS[_activation(n)](inner, x)
    assert isinstance(y, Value)
    return y


@operator("com.microsoft.FusedGemm")
def fused_gemm(n: Node, a: Value, b: Value, c: Value | None = None) -> Value:
    names = _ACTIVATIONS.get(_activation(n), ())
    return _activated(n, gemm(n, a, b, c), {x: n.attr(f"activation_{x}", None) for x in names})


@operator("com.microsoft.FusedConv")
def fused_conv(
    n: Node, x: Value, w: Value, bias: Value | None = None, residual: Value | None = None
) -> Value:
    y = conv(n, x, w, bias)
    y = n.apply("add", y, n.conform(residual, shape_of(y), "the residual")) if residual else y
    names = _ACTIVATIONS.get(_activation(n), ())
    return _activated(n, y, dict(zip(names, n.attr("activation_params", []), strict=False)))
