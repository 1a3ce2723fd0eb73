"""Finds the inputs that a scheduled kernel can overwrite with its result, as a softmax can.

The input and the result then share their memory, which halves what passes through the caches.
"""

from collections.abc import Sequence
from functools import lru_cache

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Block, Buffer, For, Kernel, Load, Stmt, Store, stmt


def _loads(x: Stmt, buffer: Buffer) -> list[Load]:
    return [load for load in stmt.reads([x]) if load.buffer == buffer]


def _stores(x: Stmt, buffer: Buffer) -> list[Load]:
    return [y.target for y in stmt.walk([x]) if isinstance(y, Store) and y.buffer == buffer]


def _goes_by_rows(body: Sequence[Stmt], source: Buffer, out: Buffer, turns: Dim = 1) -> bool:
    """Whether each run of `body` has a row to itself, and reads all of it before it writes any.

    It goes down through the loops that hold every access. `turns` counts the runs of `body`.
    """
    used = [x for x in body if _loads(x, source) or _stores(x, out)]
    match used:
        case [For(kind="serial" | "parallel") as loop]:
            return _goes_by_rows(loop.body, source, out, turns * loop.extent)
        case _:
            pass
    first_write = next((n for n, x in enumerate(used) if _stores(x, out)), 0)
    if any(_loads(x, source) for x in used[first_write:]):
        return False
    accesses = [access for x in used for access in (*_loads(x, source), *_stores(x, out))]
    if any(x.children for x in accesses) or len({x.indices[:-1] for x in accesses}) != 1:
        return False
    inner = {x.name for x in stmt.walk(used) if isinstance(x, For)}
    row = [index for index in accesses[0].indices[:-1] if isinstance(index, Dim)]
    # Every row is written, so with as many turns as rows no two turns have the same one.
    return inner.isdisjoint(sym.variables(*row)) and turns == sym.product(out.shape[:-1])


@lru_cache(maxsize=256)
def can_overwrite(kernel: Kernel, position: int) -> bool:
    """Whether the kernel's last parameter may have the same memory as the one at `position`."""
    source, out = kernel.params[position], kernel.params[-1]
    if not out.shape or (source.shape, source.dtype) != (out.shape, out.dtype):
        return False
    if any(isinstance(x, Block) for x in stmt.walk(kernel.body)):
        return False
    is_reread = any(_loads(x, out) for x in kernel.body)
    return not is_reread and _goes_by_rows(kernel.body, source, out)
