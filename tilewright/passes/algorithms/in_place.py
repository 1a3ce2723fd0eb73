"""Has the kernels that make the parts of a concatenation write them where they belong.

A kernel whose result only the concatenation needs is merged with it. If a part has other readers,
its kernel writes into the concatenation's memory (`relax.join`), and they read it there.

A merge keeps the order of all stores, so it needs only that nothing else reads the part or the
result. A join also needs that:

- nothing writes the part's positions again, as a scatter would, since its readers may come later;
- the size of the whole and the part's place in it are known when the part is made;
- only kernels of the same block use the part: a view, a loop or the caller needs it contiguous;
- the part is in no other join, and no later pass replaces its call by a constant.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, lru_cache

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.tir import Block, Buffer, Kernel, Load, Names, Stmt, Store, expr, stmt
from tilewright.passes.graph.merging import MAX_INPUTS, fused_name, only_moves, with_parameters
from tilewright.passes.graph.rewriting import producer

# A smaller part is quick to copy, and its unchanged kernel can be shared with other layers.
_LEAST_BYTES = 32 << 10
# CPUs fetch cache lines in pairs, so the readers of shorter rows would fetch the other parts too.
_LEAST_ROW_BYTES = 128


def _extended(first: Stmt, second: Stmt) -> Block | None:
    """One copy for two, if the second goes on where the first ends."""
    if not (isinstance(first, Block) and isinstance(second, Block)) or first.store.combiner:
        return None
    if not only_moves(first) or len(first.axes) != len(second.axes):
        return None
    for n, (axis, other) in enumerate(zip(first.axes, second.axes, strict=True)):
        before, after = first.axes[:n], first.axes[n + 1 :]
        if second.axes == (*before, replace(axis, extent=other.extent), *after) and (
            stmt.rename([first.store], {}, {axis.name: axis.var + axis.extent}) == (second.store,)
        ):
            longer = replace(axis, extent=axis.extent + other.extent)
            return replace(first, axes=(*before, longer, *after))
    return None


@lru_cache(maxsize=256)
def _unsplit(kernel: Kernel) -> Kernel:
    """The kernel with one copy for the neighbouring slices of a tensor, as a `Split` leaves."""
    body: list[Stmt] = []
    for x in kernel.body:
        if body and (both := _extended(body[-1], x)):
            body[-1] = both
        else:
            body.append(x)
    return kernel if len(body) == len(kernel.body) else replace(kernel, body=tuple(body))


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
            if shifted and large and target.buffer in kernel.params:
                found[kernel.params.index(part.buffer)] = block
    return found


def _writes_once(kernel: Kernel) -> bool:
    """Whether no element of the result is written twice, as by a scatter into a copy."""
    out = kernel.params[-1]
    writers = [x for x in kernel.body if out in stmt.writes([x])]
    blocks = [x for x in writers if isinstance(x, Block) and not x.store.target.children]
    points = sym.total(sym.product(axis.extent for axis in x.spatial) for x in blocks)
    return len(blocks) == len(writers) and points == out.size


def _shift(copy: Block) -> list[sym.Dim]:
    places = zip(expr.dims_of(copy.store.target), expr.dims_of(copy.store.value), strict=True)
    return [to - source for to, source in places]


def _merged(source: Kernel, joiner: Kernel, position: int) -> Kernel | None:
    """The kernel in which `source` writes its part directly, and no block copies that part."""
    copy, link = _copies(joiner)[position], source.params[-1]
    others = [x for x in joiner.body if x != copy]
    if any(x.buffer == joiner.params[position] for x in stmt.reads(others)):
        return None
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


def _merge_parts(
    call: relax.CallTirOp,
    kernels: relax.KernelTable,
    merged: Callable[[Kernel, Kernel, int], Kernel | None],
) -> relax.CallTirOp:
    """Returns the call that takes the place of `call`, which may be the same."""
    kernel, operands = _unsplit(kernels.kernel_of(call)), list(call.inputs)
    sources: list[relax.CallTirOp] = []
    for position in sorted(_copies(kernel), reverse=True):
        source = producer(x := operands[position], relax.CallTirOp)
        if not source or source.parent is not call.parent or not x.has_one_use():
            continue
        if len(source.outputs) > 1 or len(operands) + len(source.inputs) > 2 * MAX_INPUTS:
            continue
        if joined := merged(kernels.kernel_of(source), kernel, position):
            kernel, operands[position : position + 1] = joined, source.inputs
            sources.insert(0, source)
    if not sources:
        return call
    new = kernels.call(kernel, operands)
    new.location = located_at(nodes_of(*sources, call))
    Rewriter.replace_op(call, new)
    for source in sources:
        Rewriter.erase_op(source)
    return new


def _inside(kernel: Kernel, position: int, copy: Block) -> Kernel | None:
    """The kernel with a parameter widened to the result of `copy`, of which it uses its own part.

    None if an address would need a division that cancels now, as it does after a reshape.
    """
    old = kernel.params[position]
    new, shift = replace(old, shape=copy.store.buffer.shape), _shift(copy)

    def placed(x: Load) -> Load:
        if x.buffer != old:
            return x
        indices = (i + n for i, n in zip(expr.dims_of(x), shift, strict=False))
        return Load(new, tuple(indices), x.where)

    stores = (x.target for x in stmt.walk(kernel.body) if isinstance(x, Store))
    for x in {x for x in (*stmt.reads(kernel.body), *stores) if x.buffer == old}:
        known = {*sym.atoms(x.offset), *(a for n in new.shape for a in sym.atoms(n))}
        if x.children or any(a.args and a not in known for a in sym.atoms(placed(x).offset)):
            return None
    body = stmt.map_values(kernel.body, lambda value, _: expr.replace_loads(value, placed))
    body = stmt.move_stores(
        body, old, lambda x: replace(x, buffer=new, indices=placed(x.target).indices)
    )
    params = (*kernel.params[:position], new, *kernel.params[position + 1 :])
    return Kernel(kernel.name, params, body)


def _pays(part: Buffer, whole: Buffer, readers: Sequence[Kernel]) -> bool:
    """Whether a part's rows are long, and each reader's result has the same rows.

    A reader that changes them, as a U-Net's pooling does, starts a long way round to the
    concatenation. All of its memory would be held meanwhile, and the part would leave the cache.
    """
    axis = max((n for n, size in enumerate(part.shape) if size != whole.shape[n]), default=0)
    row_bytes = sym.estimate(sym.product(part.shape[axis:])) * part.itemsize
    keep_rows = all(x.params[-1].shape[:axis] == part.shape[:axis] for x in readers)
    return row_bytes >= _LEAST_ROW_BYTES and keep_rows


def _is_constant(kernel: Kernel) -> bool:
    """Whether a later pass may replace a call by its result, which then has its own memory."""
    read = {x.buffer for x in stmt.reads(kernel.body)}
    return all(x.scope == "constant" for x in kernel.params if x in read)


class _Placer:
    """Moves parts that have several readers into the memory of their concatenation."""

    def __init__(self, kernels: relax.KernelTable) -> None:
        self.kernels = kernels
        callees = Counter(call.callee.data for call in kernels.calls())
        self.shared = {call for call in kernels.calls() if callees[call.callee.data] > 1}

    def _changes(
        self, part: SSAValue, copy: Block, joiner: relax.CallTirOp, rest: Kernel
    ) -> dict[relax.CallTirOp, Kernel] | None:
        """The new kernel of each call that writes or reads a part, if all can use its new place."""
        source, whole = producer(part, relax.CallTirOp), copy.store.buffer
        uses = [(x.operation, x.index) for x in part.uses]
        reads = [(call, position) for call, position in uses if isinstance(call, relax.CallTirOp)]
        if not source or len(source.outputs) > 1 or len(reads) < len(uses):
            return None
        accesses = [*reads, (source, len(source.inputs))]
        # Compiling a second form of a kernel that layers share costs more than the copy.
        if any(call in self.shared or call.parent is not joiner.parent for call, _ in accesses):
            return None
        changes = {call: self.kernels.kernel_of(call) for call, _ in accesses} | {joiner: rest}
        own, readers = changes[source].params[-1], [changes[call] for call, _ in reads]
        # Any other dimension may be read from data only after the part is made.
        is_known = sym.variables(*whole.shape, *_shift(copy)) <= sym.variables(*own.shape)
        if not is_known or not _pays(own, whole, readers) or _is_constant(changes[source]):
            return None
        for call, position in accesses:
            if (kernel := _inside(changes[call], position, copy)) is None:
                return None
            changes[call] = kernel
        return changes

    def place_parts(self, call: relax.CallTirOp) -> None:
        kernel, (result,) = _unsplit(self.kernels.kernel_of(call)), call.outputs
        parts: list[SSAValue] = []
        for position, copy in _copies(kernel).items():
            part = call.inputs[position]
            rest = replace(kernel, body=tuple(x for x in kernel.body if x != copy))
            if part in parts or relax.join_of(part) or (rest.body and _is_constant(rest)):
                continue
            if changes := self._changes(part, copy, call, rest):
                for changed, new in changes.items():
                    self.kernels.redirect(changed, new)
                kernel = changes[call]
                parts.append(Rewriter.replace_value_with_new_type(part, result.type))
        if parts:
            join = relax.JoinOp.make([*parts, result] if kernel.body else parts, [result.type])
            join.location = call.location
            result.replace_uses_with_if(join.result, lambda use: use.operation is not join)
            Rewriter.insert_op(join, InsertPoint.after(call))
            if not kernel.body:
                Rewriter.erase_op(call)


class JoinInPlace(ModulePass):
    """Has the kernels that make the parts of a concatenation write them in their place."""

    name = "tir-join-in-place"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        merged = cache(_merged)
        concatenations, overwriters = set[relax.CallTirOp](), set[relax.CallTirOp]()
        with relax.KernelTable(op) as kernels:
            for call in (x for x in kernels.calls() if len(x.outputs) == 1):
                (kernel,), _ = kernels.renumbered(call)
                if not _copies(_unsplit(kernel)):
                    continue
                scatters = [x.owner for x in call.inputs if x.owner in overwriters]
                new = _merge_parts(call, kernels, merged)
                # A scatter that was merged in has brought along the copy that it overwrites.
                is_once = _writes_once(kernel) and all(x.parent for x in scatters)
                (concatenations if is_once else overwriters).add(new)
            placer = _Placer(kernels)
            # From the last, so that a concatenation inside another goes straight to the outer one.
            for call in reversed(kernels.calls()):
                # A concatenation may extend a state or a loop's tensor, which saves more.
                function = call.parent_op()
                is_plain = isinstance(function, relax.FuncOp) and not function.states.data
                if is_plain and call in concatenations:
                    placer.place_parts(call)
