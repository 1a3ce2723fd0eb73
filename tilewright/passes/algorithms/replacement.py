"""Replacing a sum of products in a kernel by the loops of another algorithm."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import Binding
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import (
    Alloc,
    Axis,
    Block,
    Buffer,
    Expr,
    Kernel,
    KernelBuilder,
    LoopKind,
    Prefetch,
    Stmt,
    Store,
    expr,
    stmt,
)
from tilewright.dtypes import Array
from tilewright.passes.cpu.costs import CACHE_LINE
from tilewright.passes.graph.merging import with_parameters


def only_reader(body: Sequence[Stmt], buffer: Buffer) -> Block | None:
    """The block that alone reads a temporary, if one statement alone writes it."""
    readers = [x for x in body if any(load.buffer == buffer for load in stmt.reads([x]))]
    writers = [x for x in body if buffer in stmt.writes([x])]
    single = Alloc(buffer) in body and len(readers) == len(writers) == 1
    return readers[0] if single and isinstance(readers[0], Block) else None


def point_of(axes: Sequence[Axis], flat: Dim) -> dict[str, Dim]:
    indices = sym.unflatten(flat, [axis.extent for axis in axes])
    return {axis.name: index for axis, index in zip(axes, indices, strict=True)}


def weighted_sum(terms: Iterable[tuple[float, Expr]]) -> Expr:
    """A sum of multiples. Those with a factor of 1 go first, so that each of the rest is an FMA."""
    (factor, total), *rest = sorted((t for t in terms if t[0]), key=lambda t: t[0] != 1)
    total = total if factor == 1 else total * factor
    for factor, x in rest:
        total = total + x if factor == 1 else total - x if factor == -1 else total + x * factor
    return total


@contextmanager
def each_lane(
    k: KernelBuilder, count: Dim, lanes: int, kind: LoopKind = "serial"
) -> Generator[Dim]:
    """Every index below a multiple of `lanes`, a vector at a time."""
    with (
        k.loop("vector", count // lanes, kind) as vector,
        k.loop("lane", lanes, "vectorized", lanes) as lane,
    ):
        yield vector * lanes + lane


def fetch_for(k: KernelBuilder, count: int, store: Callable[[Dim], Store]) -> None:
    """Prefetch the activations that a later run of `count` stores will read and write.

    A short run in each row is a pattern that no hardware prefetcher follows.
    """
    sample = store(sym.var("%ahead"))
    for x in (sample.target, *expr.loads(sample.value)):
        if x.buffer.scope == "global" and not x.children and sym.stride(x.offset, "%ahead") == 1:
            for n in range(0, count, CACHE_LINE // x.buffer.itemsize):
                k.body.append(Prefetch(x.buffer, sym.substitute(x.offset, {"%ahead": n}, k.ranges)))


class Replacement:
    """A kernel in which one reduction, with its epilogue, gives way to what `k` has built."""

    def __init__(self, kernel: Kernel, block: Block, added: Sequence[Buffer]) -> None:
        self.kernel, self.block, self.added = kernel, block, added
        self.k = KernelBuilder([*kernel.params, *stmt.allocations(kernel.body), *added])
        sums = block.store.target
        self._store = Store(sums.buffer, sums.indices, sums)
        self.needless: list[Stmt] = []
        while after := self._epilogue(self.needless[-1] if self.needless else block):
            value = expr.replace_nodes(after.store.value, {self._store.target: self._store.value})
            self.needless += [Alloc(self._store.buffer), after]
            self._store = Store(after.store.buffer, after.store.indices, value)

    def _epilogue(self, last: Stmt) -> Block | None:
        body, written = self.kernel.body, self._store.target
        after = only_reader(body, written.buffer)
        if after is None or after.axes != self.block.spatial:
            return None
        between = body[body.index(last) + 1 : body.index(after)]
        reads = (x for x in stmt.reads([after]) if x.buffer == written.buffer)
        follows = all(isinstance(x, Alloc) for x in between)
        return after if follows and all(x is written for x in reads) else None

    def finish(self, at: dict[str, Dim], total: Expr) -> Store:
        """The store that applies the epilogue to `total`, at a point of the spatial axes."""
        value = expr.replace_loads(
            expr.substitute(self._store.value, at),
            lambda x: total if x.buffer == self.block.store.buffer else x,
        )
        indices = tuple(sym.substitute(i, at) for i in expr.dims_of(self._store.target))
        return Store(self._store.buffer, indices, value)

    def keep_block(self, term: Expr) -> None:
        """Go on with the old reduction and its epilogue after all, but over another term."""
        self.k.body.append(replace(self.block, store=replace(self.block.store, value=term)))
        self.needless = []

    def done(self, name: str, inputs: int) -> "NewKernel":
        kept = [x for x in self.kernel.body if x not in self.needless]
        later = kept[kept.index(self.block) + 1 :]
        # What an epilogue stores to may have been declared after the block.
        declared = [x for x in later if isinstance(x, Alloc)]
        body = [*kept[: kept.index(self.block)], *declared, *self.k.body]
        body += [x for x in later if x not in declared]
        read = {load.buffer for load in stmt.reads(body)}
        used = [n for n in range(inputs) if self.kernel.params[n] in read]
        params = [*(self.kernel.params[n] for n in used), *self.added]
        return NewKernel(with_parameters(name, params, self.kernel.params[inputs:], body), used)


@dataclass(frozen=True)
class NewKernel:
    kernel: Kernel
    kept: list[int]
    """The positions of the old inputs that it takes, before those that were added."""

    def replace(
        self,
        call: relax.CallTirOp,
        kernels: relax.KernelTable,
        added: Callable[[relax.Builder], Sequence[SSAValue]],
        binding: Binding,
    ) -> None:
        insert = partial(Rewriter.insert_op, insertion_point=InsertPoint.before(call))
        b = relax.Builder(insert, call.location)
        operands = [*(call.inputs[n] for n in self.kept), *added(b)]
        new = b.add_op(kernels.call(self.kernel, operands, binding))
        Rewriter.replace_op(call, [], new.outputs)


@dataclass(frozen=True)
class Transformed:
    """A new kernel that takes one of the old one's weights multiplied by a fixed matrix."""

    new: NewKernel
    position: int
    """Of the weight, among the old inputs."""
    transform: Kernel
    matrix: Array
    name: str
    """Of the matrix."""

    def replace(self, call: relax.CallTirOp, kernels: relax.KernelTable, binding: Binding) -> None:
        """The transform becomes a call of its own, for folding to run."""

        def weights(b: relax.Builder) -> Sequence[SSAValue]:
            matrix = relax.ConstantOp.of(np.ascontiguousarray(self.matrix, np.float32), self.name)
            operands = [call.inputs[self.position], b.add_op(matrix).result]
            return b.add_op(kernels.call(self.transform, operands, binding)).outputs

        self.new.replace(call, kernels, weights, binding)


def transform_calls(module: ModuleOp, rewrite: Callable[[Kernel, int], Transformed | None]) -> None:
    """`rewrite` sees each distinct kernel once, with the number of its inputs."""
    rewritten = cache(rewrite)
    with relax.KernelTable(module) as kernels:
        for call in kernels.calls():
            (kernel,), binding = kernels.renumbered(call)
            if made := rewritten(kernel, len(call.inputs)):
                made.replace(call, kernels, binding)
