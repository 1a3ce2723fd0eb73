"""Nests of `matrix` loops, each as the WMMA instruction that it equals.

A 16 × 16 nest that stores a constant fills a fragment, and one that copies a fragment stores it.
A 16 × 16 × 16 nest that sums products multiplies two tiles of shared memory into a fragment.
"""

from collections.abc import Collection, Mapping
from typing import NoReturn

from tilewright.backends.cuda.arithmetic import constant
from tilewright.backends.cuda.source import Source, bare
from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Buffer, Const, For, Load, Stmt, Store, expr, stmt
from tilewright.errors import Error

_SIDE = 16
_SHAPE = f"{_SIDE}, {_SIDE}, {_SIDE}"


def fragment_buffers(launch: For) -> set[Buffer]:
    """The local buffers that matrix loops write. A warp holds such a buffer among its threads."""
    nests = [x for x in stmt.walk(launch.body) if isinstance(x, For) and x.kind == "matrix"]
    return {buffer for buffer in stmt.writes(nests) if buffer.scope == "local"}


def declaration(buffer: Buffer, name: str) -> str:
    rows, columns = (sym.product(dims) // _SIDE for dims in (buffer.shape[:-1], buffer.shape[-1:]))
    return f"wmma::fragment<wmma::accumulator, {_SHAPE}, float> {name}[{rows}][{columns}];"


def emit_instruction(
    source: Source, loop: For, names: Mapping[Buffer, str], fragments: Collection[Buffer]
) -> None:
    def refuse() -> NoReturn:
        raise Error(
            f"the matrix loops at {loop.name} are not the same as any tensor-core instruction"
        )

    axes: list[str] = []
    x: Stmt = loop
    while isinstance(x, For) and x.kind == "matrix" and x.extent == _SIDE and len(x.body) == 1:
        axes, x = [*axes, x.name], x.body[0]
    if not isinstance(x, Store) or len(axes) not in (2, 3):
        refuse()
    origin = dict.fromkeys(axes, 0)

    def fragment(access: Load) -> str:
        steps = [sym.stride(access.offset, axis) for axis in axes[:2]]
        if access.buffer not in fragments or steps != [access.buffer.shape[-1], 1]:
            refuse()
        *leading, column = (sym.substitute(i, origin) for i in expr.dims_of(access))
        place = (sym.flatten(leading, access.buffer.shape[:-1]), column)
        return names[access.buffer] + "".join(f"[{bare(source.index(i // _SIDE))}]" for i in place)

    def tile(access: object, row: str, column: str) -> tuple[str, str]:
        """The address and the leading dimension of a tile in memory, and its layout."""
        if (
            not isinstance(access, Load)
            or access.where
            or access.children
            or access.buffer.scope != "shared"
        ):
            refuse()
        down, across = (sym.stride(access.offset, axis) for axis in (row, column))
        leading = down if across == 1 else across
        if (
            1 not in (down, across)
            or not isinstance(leading, int)
            or leading * access.buffer.itemsize % 16
        ):
            refuse()
        start = bare(source.index(sym.substitute(access.offset, origin)))
        return (
            f"&{names[access.buffer]}[{start}], {leading}",
            "row_major" if across == 1 else "col_major",
        )

    if len(axes) == 2 and isinstance(x.value, Const):
        source.lines.append(f"wmma::fill_fragment({fragment(x.target)}, {constant(x.value)});")
    elif len(axes) == 2 and isinstance(x.value, Load):
        place, layout = tile(x.target, *axes)
        address, leading = place.rsplit(", ", 1)
        arguments = f"{address}, {fragment(x.value)}, {leading}, wmma::mem_{layout}"
        source.lines.append(f"wmma::store_matrix_sync({arguments});")
    elif len(axes) == 3 and x.factors:
        m, n, k = axes
        a, b = sorted(
            map(expr.uncast, x.factors), key=lambda e: n in sym.variables(*expr.dims_of(e))
        )
        with source.block(""):
            for role, (place, layout) in (("a", tile(a, m, k)), ("b", tile(b, k, n))):
                source.lines.append(
                    f"wmma::fragment<wmma::matrix_{role}, {_SHAPE}, __half, wmma::{layout}> {role};"
                )
                source.lines.append(f"wmma::load_matrix_sync({role}, {place});")
            source.lines.append(
                f"wmma::mma_sync({fragment(x.target)}, a, b, {fragment(x.target)});"
            )
    else:
        refuse()
