"""Builds small ONNX models, and checks Tilewright's answers against ONNX Runtime's.

model = make_model([node("Relu", "x", "y")], inputs={"x": ("n", 3)})
check(model, {"x": normal(5, 3)})
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

import tilewright as tw
from tilewright.dtypes import Array

Shape = Sequence[int | str | None]
Input = Array | Shape | tuple[str, Shape]
"""An example array, the shape of a float32 tensor, or an element type and a shape."""


def normal(*shape: int, seed: int = 0, scale: float = 1.0) -> Array:
    """Seeded float32 values. The shape is part of the seed, so that unlike arrays are unrelated."""
    values = np.random.default_rng([seed, *shape]).standard_normal(shape, dtype=np.float32)
    return np.asarray(values * np.float32(scale))


def node(
    op: str, inputs: str | Sequence[str], outputs: str | Sequence[str], **attributes: Any
) -> onnx.NodeProto:
    """One node, named after its first output. A string holds names separated by spaces."""
    inputs, outputs = (x.split() if isinstance(x, str) else x for x in (inputs, outputs))
    attributes.setdefault("name", f"{op}_{outputs[0]}")
    return helper.make_node(op, inputs, outputs, **attributes)


def make_model(
    nodes: Sequence[onnx.NodeProto],
    inputs: Mapping[str, Input],
    initializers: Mapping[str, Any] | None = None,
    outputs: Sequence[str] | None = None,
    opset: int = 18,
) -> onnx.ModelProto:
    """A model whose outputs are the last node's, unless they are named. ONNX infers their types."""
    graph = helper.make_graph(
        nodes,
        "test",
        [describe(name, value) for name, value in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs or nodes[-1].output if name],
        [numpy_helper.from_array(np.asarray(v), name) for name, v in (initializers or {}).items()],
    )
    opsets = [helper.make_opsetid("", opset)]
    # Before version 4, every initializer had to be an input too.
    version = max(4, helper.find_min_ir_version_for(opsets))
    opsets += [
        helper.make_opsetid(domain, 1) for domain in sorted({x.domain for x in nodes} - {""})
    ]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=version)
    return onnx.shape_inference.infer_shapes(model)


def describe(name: str, value: Any) -> onnx.ValueInfoProto:
    if isinstance(value, np.ndarray):
        dtype, shape = value.dtype, value.shape
    elif len(value) == 2 and isinstance(value[1], tuple | list):
        dtype, shape = np.dtype(value[0]), value[1]
    else:
        dtype, shape = np.dtype("float32"), value
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)


def reference(model: onnx.ModelProto, feeds: Mapping[str, Array]) -> list[Array]:
    """ONNX Runtime's outputs, with its graph optimizations off so that it runs what is written."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return session.run(None, dict(feeds))


def assert_close(got: Sequence[Array], want: Sequence[Array], tolerance: float = 1e-4) -> None:
    """Types, shapes, integers, NaNs and infinities are equal; the rest is close in norm."""
    assert [(x.dtype, x.shape) for x in got] == [(x.dtype, x.shape) for x in want]
    for index, (actual, expected) in enumerate(zip(got, want)):
        label = f"output {index}"
        if expected.dtype.kind in "biu":
            np.testing.assert_array_equal(actual, expected, label)
            continue
        actual, expected = actual.astype(np.float64), expected.astype(np.float64)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite], label)
        distance = np.linalg.norm(actual[finite] - expected[finite])
        assert distance <= tolerance * np.linalg.norm(expected[finite]), label


def check(
    model: onnx.ModelProto,
    *feeds: Mapping[str, Array],
    tolerance: float = 1e-4,
    opt_levels: Sequence[int] = (0, 3),
    **options: Any,
) -> None:
    """Compile once at each level, with `options` for `tw.compile`, and compare on every feed."""
    assert feeds, "nothing to compare on"
    wanted = [reference(model, feed) for feed in feeds]
    for opt_level in opt_levels:
        lib = tw.compile(model, opt_level=opt_level, **options)
        for feed, want in zip(feeds, wanted):
            try:
                assert_close(lib.run(dict(feed)), want, tolerance)
            except AssertionError as error:
                shapes = {name: value.shape for name, value in feed.items()}
                error.add_note(f"at opt_level={opt_level}, on inputs {shapes}")
                raise
