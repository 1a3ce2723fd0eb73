"""Counts the arithmetic and the memory accesses in a scheduled kernel's loops, for profiles."""

from collections import Counter, defaultdict
from collections.abc import Sequence

from tilewright import dtypes
from tilewright.backends.program import plain_expr
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Apply, Buffer, For, If, Kernel, Load, Stmt, Test, expr, stmt
from tilewright.runtime.program.work import ARITHMETIC, Arithmetic, Loop, Nest, Work

_OPERATIONS = {"fma": 2, **dict.fromkeys(("cast", "bitcast", "select", *expr.COMPARISONS), 0)}
"""How many operations an `Apply` counts as. Those not listed count as one, even `exp`."""

_Loops = tuple[tuple[str, Dim], ...]
_Counts = Counter[Arithmetic | Buffer]


def _kind(dtype: str) -> Arithmetic:
    return "float64" if dtype == "float64" else "float32" if dtype in dtypes.FLOATS else "integer"


def _operations(node: Apply) -> int:
    # Clamping an integer to fixed limits is saturation, which comes free with the instruction.
    clamps = node.op in ("min", "max") and any(isinstance(x, expr.Const) for x in node.args)
    return 0 if clamps and node.dtype not in dtypes.FLOATS else _OPERATIONS.get(node.op, 1)


def _tally(x: Stmt, counts: _Counts) -> None:
    for node in expr.walk(*stmt.values(x)):
        if isinstance(node, Apply):
            counts[_kind(node.dtype)] += _operations(node)
        elif isinstance(node, Load):
            counts[node.buffer] += 1
    if isinstance(x, stmt.Store):
        counts[x.buffer] += 1
        counts[_kind(x.buffer.dtype)] += x.combiner is not None


def _visit(body: Sequence[Stmt], loops: _Loops, nests: dict[_Loops, _Counts]) -> None:
    counts = _Counts()
    for x in body:
        if isinstance(x, For):
            _visit(x.body, (*loops, (x.name, x.extent)), nests)
            continue
        _tally(x, counts)
        if isinstance(x, If):
            # A branch on indices counts as a loop of 0 or 1 iterations. One on data is taken.
            tests = x.condition.conditions if isinstance(x.condition, Test) else ()
            taken = sym.product(sym.at_least(test, 0) for test in tests)
            _visit(x.then, (*loops, ("", taken)), nests)
            _visit(x.otherwise, (*loops, ("", 1 - taken)), nests)
    if counts:
        factor, loops = _simplified(loops)
        nests[loops].update({key: factor * count for key, count in counts.items()})


def _simplified(loops: _Loops) -> tuple[int, _Loops]:
    """Multiplies out the constant loops that no extent depends on. Returns that, and the rest."""
    needed = sym.variables(*(extent for _, extent in loops))
    factor, kept = 1, list[tuple[str, Dim]]()
    for name, extent in loops:
        if name in needed or not isinstance(extent, int):
            kept.append((name if name in needed else "", extent))
        else:
            factor *= max(extent, 0)
    return factor, tuple(kept)


def describe_work(kernel: Kernel) -> Work:
    nests: dict[_Loops, _Counts] = defaultdict(Counter)
    _visit(kernel.body, (), nests)
    most = 2**63 - 1  # The largest number that an exported file can hold.
    return Work(
        kernel.symbols,
        tuple(
            Nest(
                tuple(Loop(name, plain_expr(extent)) for name, extent in loops),
                tuple(min(counts[kind], most) for kind in ARITHMETIC),
                tuple(min(counts[param], most) for param in kernel.params),
            )
            for loops, counts in nests.items()
        ),
    )
