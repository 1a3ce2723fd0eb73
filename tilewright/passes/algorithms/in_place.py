"""Has the kernels that make the parts of a concatenation write them where they belong."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.tir import Block, Buffer, Kernel, Load, Names, Store, expr, stmt
from tilewright.passes.graph.merging import MAX_INPUTS, fused_name, with_parameters
from tilewright.passes.graph.rewriting import producer

# A smaller part is quick to copy, and its unchanged kernel can be shared with other layers.
_LEAST_BYTES = 32 << 10


@lru_cache(maxsize=256)
def _copies(kernel: Kernel) -> dict[int, Block]:
    """For each input that a kernel only copies into part of its result, the block that copies."""
    reads = [load.buffer for x in kernel.body for load in stmt.reads([x])]
    found: dict[int, Block] = {}
    for block in (x for x in kernel.body if isinstance(x, Block) and not x.store.combiner):
        part, target = block.store.value, block.store.target
        if not isinstance(part, Load) or part.where or part.children or target.buffer in reads:
            continue
        whole = [(a.var, a.extent) for a in block.axes] == [
            pair for pair in zip(part.indices, part.buffer.shape, strict=True) if pair[1] != 1
        ]
        if whole and len(target.indices) == len(part.indices) and part.buffer in kernel.params:
            shifted = sym.variables(*_shift(block)).isdisjoint(block.ranges)
            large = sym.estimate(part.buffer.size) * part.buffer.itemsize >= _LEAST_BYTES
            if (
                shifted
                and large
                and reads.count(part.buffer) == 1
                and target.buffer in kernel.params
            ):
                found[kernel.params.index(part.buffer)] = block
    return found


def _shift(copy: Block) -> list[sym.Dim]:
    places = zip(expr.dims_of(copy.store.target), expr.dims_of(copy.store.value), strict=True)
    return [to - source for to, source in places]


def _merged(source: Kernel, joiner: Kernel, position: int) -> Kernel | None:
    """The kernel in which `source` writes its part directly, and no block copies that part."""
    copy, link = _copies(joiner)[position], source.params[-1]
    stores = [x for x in stmt.walk(source.body) if isinstance(x, Store) and x.buffer == link]
    if any(x.target.children for x in stores) or any(
        x.buffer == link for x in stmt.reads(source.body)
    ):
        return None

    def buffers(kernel: Kernel) -> Sequence[Buffer]:
        return [*kernel.params, *stmt.allocations(kernel.body)]

    def placed(store: Store) -> Store:
        indices = (i + n for i, n in zip(expr.dims_of(store.target), _shift(copy), strict=True))
        return replace(store, buffer=copy.store.buffer, indices=tuple(indices))

    names = Names(x.name for x in buffers(joiner))
    renamed = {x: replace(x, name=names.fresh(x.name, "_")) for x in dict.fromkeys(buffers(source))}
    moved = stmt.move_stores(stmt.rename(source.body, renamed), renamed[link], placed)
    body = [y for x in joiner.body for y in (moved if x == copy else [x])]
    *inputs, out = joiner.params
    inputs[position : position + 1] = [renamed[x] for x in source.params[:-1]]
    return with_parameters(fused_name(source, joiner), inputs, [out], body)


class JoinInPlace(ModulePass):
    """Merges a concatenation with the kernels whose results nothing else needs."""

    name = "tir-join-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        merged = cache(_merged)
        with relax.KernelTable(op) as kernels:
            for call in (x for x in kernels.calls() if len(x.outputs) == 1):
                kernel, operands, sources = (
                    kernels.kernel_of(call),
                    list(call.inputs),
                    list[relax.CallTirOp](),
                )
                for position in sorted(_copies(kernel), reverse=True):
                    source = producer(x := operands[position], relax.CallTirOp)
                    if not source or source.parent is not call.parent or not x.has_one_use():
                        continue
                    if (
                        len(source.outputs) > 1
                        or len(operands) + len(source.inputs) > 2 * MAX_INPUTS
                    ):
                        continue
                    if joined := merged(kernels.kernel_of(source), kernel, position):
                        kernel, operands[position : position + 1] = joined, source.inputs
                        sources.insert(0, source)
                if sources:
                    new = kernels.call(kernel, operands)
                    new.location = located_at(nodes_of(*sources, call))
                    Rewriter.replace_op(call, new)
                    for source in sources:
                        Rewriter.erase_op(source)
