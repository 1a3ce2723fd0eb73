"""Keeps what a float16 model computes in float32, so that no step on the way overflows.

The sum of two −65504 masks or the square of 300 is infinite in float16. Here a value is rounded
only where the model casts to float16, and where it leaves a function, a branch or a loop's turn.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects.relax import dtype_of
from tilewright.dialects.relax.structure import yielded
from tilewright.dialects.tir import Apply, Const, Expr, Kernel, Load, Store, expr, stmt
from tilewright.passes.graph.rewriting import functions, producer
from tilewright.passes.graph.row_counts import fewest_rows, takes_whole_sequences

# The arithmetic of so many rows hides the reading of float32 weights on any CPU. Below that,
# float16 weights save more time than widening them takes.
_MANY_ROWS = 64


def _is_exact(value: Expr) -> bool:
    """Whether a value is one that float16 holds already."""
    match source := expr.uncast(value):
        case Apply(op="select", args=(_, a, b)):
            return _is_exact(a) and _is_exact(b)
        case Const(value=number):
            return expr.const(number, "float16").value == number
        case _:
            return source.dtype == "float16"


@lru_cache(maxsize=1024)
def _rounds(kernel: Kernel) -> bool:
    stores = (x for x in stmt.walk(kernel.body) if isinstance(x, Store))
    return any(
        x.buffer.dtype == "float16" and (x.combiner or not _is_exact(x.value)) for x in stores
    )


def _widened(kernel: Kernel, inputs: tuple[str, ...]) -> Kernel:
    """A kernel for inputs of these types, which writes float32 wherever it wrote float16."""
    changed = [x for x, dtype in zip(kernel.params, inputs, strict=False) if x.dtype != dtype]
    changed += (x for x in stmt.writes(kernel.body) if x.dtype == "float16")
    wide = {x: replace(x, dtype="float32") for x in changed}

    def load(x: Load) -> Expr:
        return expr.cast(Load(wide.get(x.buffer, x.buffer), x.indices, x.where), x.dtype)

    def value(root: Expr, _: object) -> Expr:
        root = expr.replace_loads(root, load)
        loads = (x for x in expr.loads(root) if x.buffer in wide.values())
        root = expr.replace_nodes(root, {expr.widen(expr.cast(x, "float16")): x for x in loads})
        if root.dtype != "float16":
            return root
        is_rounding = isinstance(root, Apply) and root.op == "cast"
        return root.children[0] if is_rounding else expr.widen(root)

    body = stmt.rename(stmt.map_values(kernel.body, value), wide)
    return Kernel(kernel.name, tuple(wide.get(x, x) for x in kernel.params), body)


def _stored(values: Sequence[SSAValue]) -> Iterator[SSAValue]:
    """Some values, and what branches and loops yield for them."""
    for value in values:
        yield value
        if isinstance(op := value.owner, relax.IfOp | relax.LoopOp):
            yield from _stored([yielded(x.block)[op.results.index(value)] for x in op.regions])


def _stays_narrow(op: relax.MatmulOp, is_long: bool) -> bool:
    """Whether a product should widen its right operand in registers, each time that it reads it."""
    weight = op.inputs[1]
    while view := producer(weight, relax.TransposeOp):
        weight = view.inputs[0]
    rows = fewest_rows(relax.shape_of(op.result)[:-1], is_long)
    is_streamed = rows < _MANY_ROWS or relax.array_of(weight) is None
    return dtype_of(op.result) == "float16" and is_streamed


class _Widener:
    def __init__(self, kernels: relax.KernelTable, function: relax.FuncOp, is_long: bool) -> None:
        self.kernels, self.is_long = kernels, is_long
        self.states = set(_stored(function.returned[::-1][: len(function.states.data)]))
        self.unrounded: dict[SSAValue, SSAValue] = {}
        """For a float16 value, the float32 one that it is the rounding of."""

    def wide(self, b: relax.Builder, x: SSAValue) -> SSAValue:
        if dtype_of(x) != "float16":
            return x
        return self.unrounded.get(x) or b.emit(relax.CastOp, x, dtype="float32", optional=1)

    def results(self, b: relax.Builder, op: Operation) -> list[SSAValue] | None:
        """What replaces an operation's results. What only moves exact elements stays narrow."""
        operands = [self.unrounded.get(x, x) for x in op.operands]
        # A cache is kept in float16 anyway, and could not grow in place if it were widened.
        joins = isinstance(op, relax.ConcatOp | relax.CallTirOp)
        if joins and not self.states.isdisjoint(op.results):
            operands = list(op.operands)
        changed = operands != list(op.operands)
        match op:
            case relax.CastOp() if op.dtype.data == "float16" and op.optional.data:
                return [b.cast(operands[0], "float32")]
            case relax.CastOp() if changed:
                return None if op.dtype.data == "float16" else [b.cast(operands[0], op.dtype.data)]
            case relax.CastOp():
                return None
            case relax.MatmulOp() if _stays_narrow(op, self.is_long):
                return [b.emit(type(op), self.wide(b, op.inputs[0]), operands[1], **op.options)]
            case relax.TensorOp() if changed or _rounds(relax.definition_of(op)):
                return [b.emit(type(op), *(self.wide(b, x) for x in op.inputs), **op.options)]
            case relax.ViewOp() if changed:
                kind = relax.TensorType(relax.Tensor(relax.shape_of(op.result), "float32"))
                return [b.add_op(relax.ViewOp.make(operands, [kind])).result]
            case relax.CallTirOp() if op.optional_rounding.data:
                kernel = self.kernels.kernel_of(op)
                if not (changed or _rounds(kernel)):
                    return None
                kernel = _widened(kernel, tuple(map(dtype_of, operands)))
                return list(b.add_op(self.kernels.call(kernel, operands)).outputs)
            case _:
                return None

    def rewrite(self, op: Operation) -> None:
        insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(op))
        if (results := self.results(b := relax.Builder(insert, op.location), op)) is None:
            return
        narrow = [b.cast(new, dtype_of(old)) for new, old in zip(results, op.results, strict=True)]
        self.unrounded |= {x: new for x, new in zip(narrow, results, strict=True) if x is not new}
        Rewriter.replace_op(op, [], narrow)


@dataclass(frozen=True)
class WidenFloat16(ModulePass):
    """Computes and keeps float16 intermediates in float32, and rounds at outputs and casts."""

    name = "relax-widen-float16"
    long_sequences: bool = False
    """Whether a product over a whole sequence of open length counts as one of many rows."""

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            for function in functions(op):
                is_long = self.long_sequences and takes_whole_sequences(function)
                widener = _Widener(kernels, function, is_long)
                for inner in list(function.walk()):
                    if "float16" in map(dtype_of, (*inner.operands, *inner.results)):
                        widener.rewrite(inner)
                if widener.unrounded:
                    relax.erase_unused(function)
