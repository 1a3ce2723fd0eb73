"""How a kernel reads and writes, and the ways to make one kernel of two."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import parameter_names, stem
from tilewright.dialects.symbolic import Dim, Ranges
from tilewright.dialects.tir import (
    Alloc,
    Apply,
    Block,
    Buffer,
    Expr,
    For,
    Kernel,
    Load,
    Names,
    Stmt,
    Store,
    expr,
    stmt,
)

# Limits that keep a long chain of operations from making compile time quadratic.
_MAX_NODES, MAX_INPUTS, _MAX_NAME_PARTS = 128, 32, 10
# Fusion substitutes one index into another, which can double its size each time. This caps it.
_MAX_INDEX_SIZE = 256
# Elements in a row that take longer to copy than a division in their address takes.
_LONG_RUN = 16


def with_parameters(
    name: str, inputs: Sequence[Buffer], outputs: Sequence[Buffer], body: Sequence[Stmt]
) -> Kernel:
    """A kernel whose parameters are renamed by position."""
    old, names = (*inputs, *outputs), parameter_names(len(inputs), len(outputs))
    params = tuple(Buffer(n, b.dtype, b.shape, b.scope) for n, b in zip(names, old, strict=True))
    return Kernel(name, params, stmt.rename(body, dict(zip(old, params, strict=True))))


def _fills(block: Block, buffer: Buffer) -> bool:
    """Whether a block writes all of a buffer, each of whose indices is one of its axes."""
    written = [(i, n) for i, n in zip(block.store.indices, buffer.shape, strict=False) if n != 1]
    return block.store.buffer == buffer and written == [
        (a.var, a.extent) for a in block.spatial if a.extent != 1
    ]


@lru_cache(maxsize=1024)
def injective_block(kernel: Kernel) -> Block | None:
    """The kernel's only block, if it computes each output element alone, with no reduction."""
    match kernel.body:
        case (Block() as block,) if not block.store.combiner and _fills(block, kernel.params[-1]):
            return block
        case _:
            return None


def only_moves(block: Block) -> bool:
    value = block.store.value
    return isinstance(value, Load) and not value.children and not value.where


@lru_cache(maxsize=1024)
def reshaped_parameter(kernel: Kernel) -> int | None:
    """The parameter that a kernel copies in flat order, if that is all that it does."""
    block = injective_block(kernel)
    if block and only_moves(block) and isinstance(load := block.store.value, Load):
        return (
            kernel.params.index(load.buffer) if load.offset == block.store.target.offset else None
        )
    return None


def _readers(
    body: Sequence[Stmt], buffer: Buffer, ranges: Ranges
) -> Iterator[tuple[Load, Block | None, Ranges]]:
    """Each load of a buffer, with the block and all the loops that it is in."""
    for x in body:
        if isinstance(x, Block):
            loads = (load for load in x.store.loads if load.buffer == buffer)
            yield from ((load, x, {**ranges, **x.ranges}) for load in loads)
            continue
        yield from (
            (load, None, ranges) for load in expr.loads(*stmt.values(x)) if load.buffer == buffer
        )
        for inner in stmt.bodies(x):
            yield from _readers(
                inner, buffer, {**ranges, x.name: x.extent} if isinstance(x, For) else ranges
            )


def _is_dense(load: Load, block: Block) -> bool:
    return not block.spatial or sym.stride(load.offset, block.spatial[-1].name) in (0, 1)


@lru_cache(maxsize=1024)
def _index_size(index: Dim | Expr) -> int:
    if isinstance(index, Expr):
        return 1
    return sum(1 + sum(map(_index_size, atom.args)) for atom in sym.atoms(index))


def is_contraction(block: Block) -> bool:
    return bool(block.store.factors) and len(expr.loads(block.store.value)) == 2


def _needs_runs(load: Load, block: Block) -> bool:
    """Whether a product needs the terms of each row to stay next to one another in memory.

    Integer instructions load several at once, and a convolution reads each of them many times.
    """
    terms = [axis for axis in block.axes if axis.reduce]
    if not (is_contraction(block) and terms and block.spatial):
        return False
    column, step = (sym.stride(load.offset, axis.name) for axis in (block.spatial[-1], terms[-1]))
    deep = len(terms) > 1 and sym.estimate(terms[-1].extent) >= 16
    return column == 0 and step == 1 and (deep or load.dtype in ("uint8", "int8", "int16"))


def _reads_long_runs(load: Load, block: Block) -> bool:
    """Whether a block reads whole rows, once each, so that any way to find a row is quick."""
    if block.store.combiner or not block.spatial:
        return False
    last = block.spatial[-1]
    return sym.stride(load.offset, last.name) == 1 and sym.smallest(last.extent) >= _LONG_RUN


def _is_slower(new: Load, old: Load, block: Block, reused: bool) -> bool:
    """Whether a block would be slower to run or to compile, with `new` in the place of `old`."""
    # A contraction copies its operands into order once. Any other block that reuses scattered
    # elements would have to gather them at every use.
    needs_density = reused and not is_contraction(block) and _is_dense(old, block)
    return (
        sum(map(_index_size, new.indices)) > _MAX_INDEX_SIZE
        or (block.is_affine(old) and not (block.is_affine(new) or _reads_long_runs(new, block)))
        or (_needs_runs(old, block) and not _needs_runs(new, block))
        or (needs_density and not _is_dense(new, block))
    )


def _only_scales(block: Block) -> bool:
    """Whether a block multiplies a tensor by one number, as a dynamically quantized product does
    with its columns' scales. Doing that again at each use takes one instruction.
    """
    value = block.store.value
    if not (isinstance(value, Apply) and value.op == "mul"):
        return False
    loads = [x for x in value.args if isinstance(x, Load) and not (x.children or x.where)]
    return len(loads) == 2 and any(x.buffer.size == 1 for x in loads)


def _worth_inlining(source: Block, readers: Sequence[tuple[Load, Block | None, Ranges]]) -> bool:
    store = source.store
    for load, block, ranges in readers:
        if block is None or load.children:
            return False
        # Padding makes a reader a little larger than what it reads, which is not reuse.
        points = sym.estimate(sym.product(ranges.values()))
        reused = points > 2 * sym.estimate(store.buffer.size) or len(readers) > 1
        is_cheap = only_moves(source) or (_only_scales(source) and not block.store.combiner)
        if not is_cheap and (reused or is_contraction(block)):
            return False
        # A lookup is quickest along its own rows. Transposing its result afterwards costs less.
        is_transposed = points >= sym.estimate(store.buffer.size) and not _is_dense(load, block)
        if is_transposed and any(x.children for x in store.loads):
            return False
        inlined = expr.element_of(store.target, store.value, load, ranges)
        if any(_is_slower(new, load, block, reused) for new in expr.loads(inlined)):
            return False
    return True


def fused_name(first: Kernel, second: Kernel) -> str:
    head, tail = (stem(kernel.name).removeprefix("fused_").split("_") for kernel in (first, second))
    # Name each fused operation once, however many reshapes and slices a kernel takes in.
    if (block := injective_block(first)) and only_moves(block):
        head = [part for part in head if part not in tail]
    return "_".join(["fused", *(head + tail)[:_MAX_NAME_PARTS]])


def _is_small(body: Sequence[Stmt]) -> bool:
    sizes = (len(expr.walk(*stmt.values(x))) for x in stmt.walk(body))
    return max(sizes, default=0) <= _MAX_NODES


def is_elementwise_on(kernel: Kernel, link: Buffer) -> bool:
    """Whether each output element reads just the element of `link` at its own flat position."""
    if (block := injective_block(kernel)) is None or link.size != kernel.params[-1].size:
        return False
    if link.size == 0:  # Strides are 0, so flat positions are equal whatever the indices.
        return False
    reads = [load for load in block.store.loads if load.buffer == link]
    return all(x.offset == block.store.target.offset and not (x.where or x.children) for x in reads)


def inline_producer(
    producer: Kernel, consumer: Kernel, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Kernel | None:
    """One kernel that computes an injective producer's elements where they are read."""
    link = producer.params[-1]
    source = injective_block(producer)
    if source is None or not _worth_inlining(source, list(_readers(consumer.body, link, {}))):
        return None

    def inlined(value: Expr, ranges: Ranges) -> Expr:
        target, element = source.store.target, source.store.value
        return expr.replace_loads(
            value, lambda x: expr.element_of(target, element, x, ranges) if x.buffer == link else x
        )

    body = stmt.map_values(consumer.body, inlined)
    return (
        with_parameters(fused_name(producer, consumer), inputs, outputs, body)
        if _is_small(body)
        else None
    )


def attach_epilogue(
    producer: Kernel, consumer: Kernel, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Kernel | None:
    """One kernel that applies an elementwise consumer to each element once it is produced."""
    link, epilogue = producer.params[-1], injective_block(consumer)
    body, last = list(producer.body[:-1]), producer.body[-1] if producer.body else None
    if epilogue is None or only_moves(epilogue) or not is_elementwise_on(consumer, link):
        return None
    if not isinstance(last, Block) or link in stmt.writes(body):
        return None
    if sym.product(axis.extent for axis in last.spatial) != link.size:
        return None
    element = last.store.value
    if last.store.combiner:
        taken = Names(buffer.name for buffer in stmt.allocations(body))
        sums = Buffer(
            taken.fresh("reduced"), link.dtype, tuple(axis.extent for axis in last.spatial)
        )
        element = Load(sums, tuple(axis.var for axis in last.spatial), ())
        body += [
            Alloc(sums),
            replace(
                last,
                name=sums.name,
                store=replace(last.store, buffer=sums, indices=element.indices),
            ),
        ]
    out = consumer.params[-1]
    indices: list[Dim] = sym.reindex(
        expr.dims_of(last.store.target), link.shape, out.shape, last.ranges
    )
    value = expr.element_of(
        epilogue.store.target, epilogue.store.value, Load(out, tuple(indices), ()), last.ranges
    )
    value = expr.replace_loads(value, lambda x: element if x.buffer == link else x)
    block = Block(epilogue.name, last.spatial, Store(out, tuple(indices), value))
    if not all(map(block.is_affine, expr.loads(value))) or not _is_small([block]):
        return None
    return with_parameters(fused_name(producer, consumer), inputs, outputs, [*body, block])
