"""Finds the chains of calls whose intermediate results are too large for the cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.tir import Alloc, Block, Buffer, Kernel, KernelBuilder, stmt
from tilewright.passes.algorithms.bands.costs import band_height, likely_bytes, overflows_cache
from tilewright.passes.algorithms.bands.loops import write_bands
from tilewright.passes.algorithms.bands.plan import plan_bands
from tilewright.passes.graph.merging import MAX_INPUTS, with_parameters
from tilewright.passes.graph.rewriting import producer
from tilewright.passes.schedule.patterns import inline_gathers
from tilewright.passes.schedule.primitives import Schedule
from tilewright.target import Target, parse_target

_LONGEST = 4
_NAME_PARTS = 16

_Link = tuple[Kernel, tuple[int, ...]]
"""A kernel, and for each of its parameters the number of a value in the chain."""


def _blocks(link: _Link, number: int) -> list[Block]:
    """A kernel's blocks, on the chain's buffers, and with its padding read in place."""
    kernel, wiring = link
    own = {x.buffer: f"{x.buffer.name}.{number}" for x in kernel.body if isinstance(x, Alloc)}
    names = own | {p: f"value{n}" for p, n in zip(kernel.params, wiring, strict=True)}
    renamed = {buffer: replace(buffer, name=name) for buffer, name in names.items()}
    blocks = [x for x in stmt.rename(kernel.body, renamed) if isinstance(x, Block)]
    s = Schedule(blocks, [renamed[buffer] for buffer in own])
    inline_gathers(s, keep_for_contractions=True)
    return [Block(stage.name, tuple(stage.axes), stage.store) for stage in s.stages]


def _merged(chain: tuple[_Link, ...], inputs: int, target: Target) -> Kernel | None:
    """The chain's values are numbered with its inputs first, and then each kernel's result."""
    steps = [_blocks(link, n) for n, link in enumerate(chain)]
    blocks = [block for step in steps for block in step]
    buffers = {
        n: replace(p, name=f"value{n}")
        for k, wiring in chain
        for p, n in zip(k.params, wiring, strict=True)
    }
    *links, out = (buffers[n] for n in range(inputs, len(buffers)))
    if sum(block.store.buffer == out for block in blocks) != 1 or blocks[-1].store.buffer != out:
        return None
    for depth in range(1, len(blocks[-1].spatial)):
        plan = plan_bands(blocks, depth)
        saves = all(x in plan.places for x in links) if links else plan.window
        if saves and (height := band_height(blocks, plan, target)):
            k, whole = KernelBuilder([]), [x for x in blocks if x not in plan.leading]
            k.body += [*map(Alloc, dict.fromkeys(x.store.buffer for x in whole)), *whole]
            write_bands(k, [[x for x in step if x in plan.leading] for step in steps], plan, height)
            parts = [x for kernel, _ in chain for x in stem(kernel.name).split("_") if x != "fused"]
            name = "_".join(["banded", *parts[:_NAME_PARTS]])
            return with_parameters(name, [buffers[n] for n in range(inputs)], [out], k.body)
    return None


def _operands(calls: Sequence[relax.CallTirOp]) -> list[SSAValue]:
    inside = {x for call in calls for x in call.outputs}
    return list(dict.fromkeys(x for call in calls for x in call.inputs if x not in inside))


class _Fuser:
    def __init__(self, kernels: relax.KernelTable, target: Target) -> None:
        self.kernels, self.target = kernels, target
        self.merged = cache(partial(_merged, target=target))

    def own(self, call: relax.CallTirOp) -> Kernel:
        return self.kernels.renumbered(call)[0][0]

    def is_plain(self, call: relax.CallTirOp) -> bool:
        body = self.kernels.callee_of(call).body
        plain = all(isinstance(x, Alloc | Block) for x in body)
        return bool(body) and plain and len(call.outputs) == 1

    def streamed(self, call: relax.CallTirOp) -> list[tuple[Buffer, SSAValue]]:
        pairs = zip(self.own(call).params, call.inputs, strict=False)
        return [(param, x) for param, x in pairs if param.scope != "constant"]

    def has_large_copy(self, call: relax.CallTirOp) -> bool:
        """Whether a kernel starts by filling a large temporary, such as its input with padding."""
        match [block.store for block in self.own(call).blocks]:
            case [copy, product, *_] if product.factors and not copy.combiner:
                return overflows_cache(copy.buffer, self.target)
            case _:
                return False

    def before(self, chain: Sequence[relax.CallTirOp]) -> relax.CallTirOp | None:
        """The call that makes a large input of the first, if nothing outside the chain needs it."""
        for param, x in self.streamed(call := chain[0]):
            source = producer(x, relax.CallTirOp)
            own = source and source.parent is call.parent
            own = own and all(use.operation in chain for use in x.uses)
            if source and own and overflows_cache(param, self.target) and self.is_plain(source):
                return source
        return None

    def kernel(self, calls: Sequence[relax.CallTirOp], kernels: Sequence[Kernel]) -> Kernel | None:
        operands = _operands(calls)
        numbers = {x: n for n, x in enumerate([*operands, *(c.outputs[0] for c in calls)])}
        chain = tuple(
            (kernel, tuple(numbers[x] for x in (*c.inputs, *c.outputs)))
            for c, kernel in zip(calls, kernels, strict=True)
        )
        return self.merged(chain, len(operands)) if len(operands) <= MAX_INPUTS else None

    def fuse_ending_at(self, last: relax.CallTirOp) -> None:
        """Of the chains that can be fused, take the one that starts from the smallest tensor."""
        calls = [last]
        while len(calls) < _LONGEST and (source := self.before(calls)):
            calls.insert(0, source)

        def read(start: int) -> int:
            return max((likely_bytes(x) for x, _ in self.streamed(calls[start])), default=0)

        alone = [len(calls) - 1] * self.has_large_copy(last)
        for start in (*sorted(range(len(calls) - 1), key=read), *alone):
            kernels, binding = self.kernels.renumbered(*(chain := calls[start:]))
            if kernel := self.kernel(chain, kernels):
                fused = self.kernels.call(kernel, _operands(chain), binding)
                fused.location = located_at(nodes_of(*chain))
                Rewriter.replace_op(last, fused)
                for call in reversed(chain[:-1]):
                    Rewriter.erase_op(call)
                return


@dataclass(frozen=True)
class FuseBands(ModulePass):
    """Runs chains of products, windows and norms by bands of rows, which stay in the cache."""

    name = "tir-fuse-bands"
    target: str = "llvm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            fuser = _Fuser(kernels, parse_target(self.target))
            for call in reversed(kernels.calls()):
                if call.parent is not None and fuser.is_plain(call):
                    fuser.fuse_ending_at(call)
