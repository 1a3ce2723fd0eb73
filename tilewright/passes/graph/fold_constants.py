"""Constant folding, of weights and of shape arithmetic."""

import hashlib
from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright import dtypes
from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.relax.constants import LITERAL_LIMIT, Weight
from tilewright.dialects.relax.folding import fold, kernel_behind
from tilewright.dtypes import Array
from tilewright.passes.graph.folds import record_fold
from tilewright.passes.graph.rewriting import erase_dead, functions, producer
from tilewright.runtime.host.memory import aligned_empty


def _label(node: tir.Expr) -> object:
    """What tells a node apart, besides its type, its index expressions and its children."""
    if isinstance(node, tir.Load):
        computed = [axis for axis, index in enumerate(node.indices) if isinstance(index, tir.Expr)]
        return (node.buffer.name, computed) if computed else node.buffer.name
    return node.op if isinstance(node, tir.Apply) else node


@lru_cache(maxsize=256)
def _describe(kernel: tir.Kernel) -> str:
    """What a kernel computes, as text that is the same in every process."""
    parts: list[object] = [[(param.dtype, param.shape) for param in kernel.params]]
    for block in kernel.blocks:
        nodes = list(tir.expr.walk(block.store.value, block.store.target))
        numbers = {node: n for n, node in enumerate(nodes)}
        parts += [block.axes, block.store.combiner]
        parts += [
            (_label(node), node.dtype, tir.expr.dims_of(node), [numbers[x] for x in node.children])
            for node in nodes
        ]
    return repr(parts)


def derived_name(sources: Sequence[Weight], recipe: str) -> tuple[str, str]:
    """The name of a weight that is made from others, and the digest at the end of that name."""
    digest = hashlib.blake2b(recipe.encode(), digest_size=6).hexdigest()
    stems = (x.name.removesuffix(f".{x.derivation}" if x.derivation else "") for x in sources)
    return f"{next(stems, 'constant')}.{digest}", digest


def _constants(
    op: Operation, kernel: tir.Kernel, inputs: Sequence[Array], arrays: Sequence[Array]
) -> list[relax.ConstantOp]:
    """A derived weight is named after its source and a digest of how it was made from it.

    Weights of one name count as the same, so the digest has to cover all that decides the values.
    """
    origins: list[object] = []
    weights: list[Weight] = []
    for operand, elements in zip(op.operands, inputs, strict=True):
        if (constant := producer(operand, relax.ConstantOp)) is None:
            origins.append(elements.tolist())  # They are symbolic integers.
            continue
        weights.append(weight := constant.value.data)
        origins.append(weight.name or weight.literal)
    named = [weight for weight in weights if weight.name]
    sources = frozenset[str]().union(*(weight.origins for weight in named))
    recipe = repr([_describe(kernel), *origins])
    constants: list[relax.ConstantOp] = []
    for index, array in enumerate(arrays):
        anonymous = not named and array.size <= LITERAL_LIMIT
        label = ("", "") if anonymous else derived_name(named, f"{index}{recipe}")
        constants.append(relax.ConstantOp.of(array, *label, sources))
    if len(weights) == len(inputs):
        record_fold(kernel, zip(weights, inputs), zip((x.value.data for x in constants), arrays))
    return constants


def _unpacks_weight(op: Operation) -> bool:
    """Whether this widens a matrix of bytes that a product can read as it is, in a quarter or less
    of the traffic: an integer operand's cast, or a kernel that dequantizes.
    """
    if not op.operands or len(op.results) != 1:
        return False
    source = max(map(relax.tensor_of, op.operands), key=lambda x: sym.estimate(x.size))
    result = relax.tensor_of(op.results[0])
    dequantizes = isinstance(op, relax.CallTirOp) and result.dtype in dtypes.FLOATS
    return (
        source.dtype in dtypes.BYTES
        and sum(dim != 1 for dim in source.shape) > 1
        and (result.dtype == "int32" or dequantizes)
        and sym.nonnegative(result.size - source.size)
    )


class FoldingBuilder(relax.Builder):
    """Gives a constant for an operation on constants, so a rewrite can build on its own work."""

    def emit(self, kind: type[relax.TensorOp], *operands: SSAValue, **options: Any) -> SSAValue:
        op = kind.of(*operands, **options)
        inputs = [array for x in operands if (array := relax.array_of(x)) is not None]
        foldable = len(inputs) == len(operands) and not _unpacks_weight(op)
        if foldable and (arrays := fold(op, inputs, None)):
            (constant,) = _constants(op, relax.definition_of(op), inputs, arrays)
            op.drop_all_references()
            return self.add_op(constant).result
        return self.add_op(op).result


def _fold_function(function: relax.FuncOp, kernels: relax.KernelTable) -> None:
    symbolic: dict[SSAValue, Array] = {}
    for op in within(function):
        if op.parent is None or not isinstance(op, relax.TensorOp | relax.CallTirOp):
            continue
        known = (symbolic[x] if x in symbolic else relax.array_of(x) for x in op.operands)
        inputs = [array for array in known if array is not None]
        if len(inputs) < len(op.operands) or _unpacks_weight(op):
            continue
        if not (arrays := fold(op, inputs, kernels, aligned_empty)):
            continue
        b = relax.Builder(
            partial(Rewriter.insert_op, insertion_point=InsertPoint.before(op)), op.location
        )
        values: Sequence[SSAValue] = op.results
        if all(array.dtype != object for array in arrays):
            kernel = kernel_behind(op, kernels)
            assert kernel is not None
            values = [b.add_op(x).result for x in _constants(op, kernel, inputs, arrays)]
        elif len(arrays) == 1 and op.operands and relax.dtype_of(op.results[0]) == "int64":
            dims = [x if isinstance(x, sym.Sym) else int(x) for x in arrays[0].flat]
            values = [b.reshape(b.emit(relax.ShapeTensorOp, values=dims), arrays[0].shape)]
        for result, value, array in zip(op.results, values, arrays, strict=True):
            if value is not result:
                result.replace_all_uses_with(value)
            if array.dtype == object:
                symbolic[value] = array
        erase_dead(op, Rewriter.erase_op)


class FoldConstants(ModulePass):
    """Evaluates operations and kernels whose operands are all constants or symbolic integers."""

    name = "relax-fold-constants"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for function in functions(op):
                _fold_function(function, kernels)
