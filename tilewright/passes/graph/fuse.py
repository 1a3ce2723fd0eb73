"""Fusion of kernels. It looks at how blocks read and write, and never at operators' names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter, RewritePattern

from tilewright.dialects import relax
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.tir import Buffer, Kernel, stmt
from tilewright.passes.graph import merging
from tilewright.passes.graph.rewriting import apply_pattern, erase_dead, producer

Merge: TypeAlias = Callable[[Kernel, Kernel, Sequence[Buffer], Sequence[Buffer]], Kernel | None]
"""From a producer and a consumer that share their buffers, and the parameters of their fusion."""


def _chain_elementwise(
    first: Kernel, second: Kernel, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Kernel | None:
    """Arithmetic is gathered first, so that a transpose cannot draw it away from a contraction."""
    source, reader = merging.injective_block(first), merging.injective_block(second)
    if source is None or reader is None or not merging.is_elementwise_on(second, first.params[-1]):
        return None
    if merging.only_moves(reader) or (
        merging.only_moves(source) and merging.reshaped_parameter(first) is None
    ):
        return None
    return merging.inline_producer(first, second, inputs, outputs)


def _rebound(kernel: Kernel, params: Sequence[Buffer]) -> Kernel:
    return Kernel(
        kernel.name,
        tuple(params),
        stmt.rename(kernel.body, dict(zip(kernel.params, params, strict=True))),
    )


@dataclass
class FusePattern(RewritePattern):
    """Merges a call with the call that makes one of its operands."""

    kernels: relax.KernelTable
    merge: Merge
    # Layers repeat, so most pairs of kernels have been seen before.
    seen: dict[object, Kernel | None] = field(default_factory=dict[object, Kernel | None])

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, relax.CallTirOp) or len(op.inputs) > merging.MAX_INPUTS:
            return
        for link in dict.fromkeys(op.inputs):
            source = producer(link, relax.CallTirOp)
            if (
                source
                and len(source.outputs) == 1
                and source.parent is op.parent
                and self._is_free(source, op)
                and not (self.merge is _chain_elementwise and self._are_two_epilogues(source, op))
            ):
                operands = list(
                    dict.fromkeys(
                        y for x in op.inputs for y in (source.inputs if x is link else [x])
                    )
                )
                if len(operands) <= merging.MAX_INPUTS and (
                    kernel := self._fuse(source, op, operands)
                ):
                    call = self.kernels.call(kernel, operands)
                    call.location = located_at(nodes_of(source, op))
                    rewriter.replace(op, call)
                    erase_dead(source, rewriter.erase)
                    return

    def _is_free(self, source: relax.CallTirOp, user: Operation) -> bool:
        """Whether fusing repeats no work: the result has no other user, or costs only an index."""
        if all(use.operation is user for use in source.outputs[0].uses):
            return True
        block = merging.injective_block(self.kernels.kernel_of(source))
        return block is not None and merging.only_moves(block)

    def _are_two_epilogues(self, *calls: relax.CallTirOp) -> bool:
        """Whether each follows a reduction of its own. Left apart, more layers come out alike."""

        def sums(call: relax.CallTirOp) -> set[relax.CallTirOp]:
            sources = (producer(x, relax.CallTirOp) for x in call.inputs if x.has_one_use())
            last = ((x, self.kernels.kernel_of(x).blocks[-1:]) for x in sources if x)
            return {x for x, blocks in last if blocks and merging.is_contraction(blocks[0])}

        return all(map(sums, calls))

    def _fuse(
        self, source: relax.CallTirOp, user: relax.CallTirOp, operands: list[SSAValue]
    ) -> Kernel | None:
        places = {x: n for n, x in enumerate([*operands, *source.outputs, *user.outputs])}
        calls = [
            (self.kernels.kernel_of(c), tuple(places[x] for x in (*c.inputs, *c.outputs)))
            for c in (source, user)
        ]
        if (key := tuple(calls)) not in self.seen:
            shared = {
                n: replace(p, name=f"shared{n}")
                for k, wiring in calls
                for n, p in zip(wiring, k.params, strict=True)
            }
            first, second = (
                _rebound(kernel, [shared[n] for n in wiring]) for kernel, wiring in calls
            )
            buffers = [shared[n] for n in range(len(places))]
            self.seen[key] = self.merge(
                first, second, buffers[: len(operands)], buffers[len(operands) + 1 :]
            )
        return self.seen[key]


@dataclass(frozen=True)
class Fuse(ModulePass):
    """Fuses elementwise chains, makes them epilogues, and inlines what is left into its readers."""

    name = "relax-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            # Consumers go first, so that both arms of a diamond are in one kernel by its top.
            for merge in (_chain_elementwise, merging.attach_epilogue, merging.inline_producer):
                apply_pattern(op, FusePattern(kernels, merge), reverse=True)
