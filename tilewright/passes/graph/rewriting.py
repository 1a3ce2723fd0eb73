"""What graph rewrites share: a rewrite is a function from an operation to its replacement."""

from abc import ABC
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeAlias, TypeVar

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from tilewright.dialects import relax
from tilewright.dialects.attributes import located_at, nodes_of, within

_Op = TypeVar("_Op", bound=Operation)

Rewrite: TypeAlias = Callable[[relax.Builder, Any], SSAValue | None]
"""Returns the value to use instead, or None. It builds nothing unless it returns a value."""


def functions(module: ModuleOp) -> list[relax.FuncOp]:
    return [op for op in module.ops if isinstance(op, relax.FuncOp)]


def erase_dead(op: Operation, erase: Callable[[Operation], object]) -> list[Operation]:
    """Erase an operation if nothing uses it, and then whatever only it used. Returns them all."""
    erased, pending = list[Operation](), [op]
    while pending:
        if (op := pending.pop()).parent is not None and relax.is_dead(op):
            pending += [x.owner for x in op.operands if isinstance(x.owner, Operation)]
            erase(op)
            erased.append(op)
            op.properties.clear()  # Frees a weight now, and not when cycles are next collected.
    return erased


def replace_value(op: Operation, value: SSAValue, rewriter: PatternRewriter) -> None:
    """Use `value` for an operation's result. A new operation inherits the nodes it replaces."""
    assert value.type == op.results[0].type, f"{op.name}: {value.type} for {op.results[0].type}"
    fresh = not value.uses and isinstance(value.owner, Operation)
    # A transpose made for a layout has the nodes of its source, and must not carry them onwards.
    transposes = filter(None, (producer(x, relax.TransposeOp) for x in op.operands))
    sources = [x for t in transposes if isinstance(x := t.inputs[0].owner, Operation)]
    rewriter.replace_all_uses_with(op.results[0], value)
    erased = erase_dead(op, rewriter.erase)
    if fresh and isinstance(value.owner, Operation) and len(erased) > 1:
        elsewhere = set(nodes_of(*(x for x in sources if x.parent is not None)))
        inherited = (x for x in nodes_of(*reversed(erased)) if x not in elsewhere)
        value.owner.location = located_at([*inherited, *nodes_of(value.owner)])


class KindPattern(RewritePattern, ABC):
    kinds: tuple[type[Operation], ...] = (Operation,)
    """The classes of operation that it may match."""


@dataclass
class TablePattern(KindPattern):
    """Tries the rewrites that are listed for an operation's class."""

    table: Sequence[tuple[type[Operation], Rewrite]]
    builder: type[relax.Builder] = relax.Builder
    _by_class: dict[type, list[Rewrite]] = field(default_factory=dict[type, list[Rewrite]])

    def __post_init__(self) -> None:
        self.kinds = tuple(kind for kind, _ in self.table)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if (rewrites := self._by_class.get(type(op))) is None:
            rewrites = self._by_class[type(op)] = [x for k, x in self.table if isinstance(op, k)]
        for rewrite in rewrites if rewrites and op.results[0].uses else ():
            if (value := rewrite(self.builder(rewriter.insert, op.location), op)) is not None:
                replace_value(op, value, rewriter)
                return


class _Walker(PatternRewriteWalker):
    """It starts each sweep from only those operations that the pattern may match."""

    def __init__(self, pattern: KindPattern, function: relax.FuncOp, reverse: bool) -> None:
        super().__init__(pattern, walk_reverse=reverse)
        self._function, self._kinds = function, pattern.kinds

    def _populate_worklist(self, op: Operation | Region | Block) -> None:
        found = [x for x in within(self._function) if isinstance(x, self._kinds)]
        for x in found if self.walk_reverse else reversed(found):
            self._worklist.push(x)


def apply_pattern(module: ModuleOp, pattern: KindPattern, reverse: bool = False) -> None:
    for function in functions(module):
        _Walker(pattern, function, reverse).rewrite_region(function.body)


def apply_table(module: ModuleOp, pattern: TablePattern) -> None:
    with relax.KernelTable(module):  # It erases a kernel whose last call a rewrite made needless.
        apply_pattern(module, pattern)


class TablePass(ModulePass):
    """A pass that applies a table of rewrites until none fires."""

    pattern: ClassVar[TablePattern]

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        apply_table(op, self.pattern)


def producer(value: SSAValue, kind: type[_Op]) -> _Op | None:
    return value.owner if isinstance(value.owner, kind) else None


def operands(value: SSAValue, name: str) -> Sequence[SSAValue]:
    """The operands of the elementwise operation `name`, if that made the value."""
    op = producer(value, relax.ELEMENTWISE[name])
    return op.inputs if op else ()


def commuted(value: SSAValue, name: str) -> Iterator[tuple[SSAValue, SSAValue]]:
    """The two operands of `name`, in both orders."""
    if pair := operands(value, name):
        yield pair[0], pair[1]
        yield pair[1], pair[0]


def is_uniform(value: SSAValue, along: Callable[[int], bool]) -> bool:
    """Whether a value broadcasts along some axes, which are counted from the end."""
    shape = relax.shape_of(value)
    return all(dim == 1 for axis, dim in enumerate(shape, -len(shape)) if along(axis))


def scalar_operand(value: SSAValue, name: str) -> tuple[SSAValue, float] | None:
    """`x` and `c`, if the value is `x name c` for a scalar that leaves the shape of `x` alone."""
    pairs = list(commuted(value, name))[: 1 if name in ("sub", "div", "pow") else 2]
    for x, c in pairs:
        if (number := relax.scalar_of(c)) is not None and x.type == value.type:
            return x, number
    return None


def scaled(value: SSAValue) -> tuple[SSAValue, float] | None:
    """`x` and `c`, if the value is `x * c`, written as a product or as a quotient."""
    if (quotient := scalar_operand(value, "div")) and quotient[1] != 0:
        return quotient[0], 1 / quotient[1]
    return scalar_operand(value, "mul")
