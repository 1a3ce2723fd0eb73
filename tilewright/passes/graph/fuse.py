"""Fusion of kernels. It looks at how blocks read and write, and never at operators' names."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.pattern_rewriter import PatternRewriter

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects.attributes import located_at, nodes_of
from tilewright.dialects.relax.kernels import parameter_names
from tilewright.dialects.tir import Block, Buffer, Kernel, expr, stmt
from tilewright.passes.graph import merging
from tilewright.passes.graph.rewriting import KindPattern, apply_pattern, erase_dead, producer

Merge: TypeAlias = Callable[[Kernel, Kernel, Sequence[Buffer], Sequence[Buffer]], Kernel | None]
"""From a producer and a consumer that share their buffers, and the parameters of their fusion."""


def _is_bytes(x: SSAValue) -> bool:
    return relax.dtype_of(x) in dtypes.BYTES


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
class FusePattern(KindPattern):
    """Merges a call with the call that makes one of its operands."""

    kinds = (relax.CallTirOp,)
    kernels: relax.KernelTable
    merge: Merge
    injective: tuple[bool, bool]
    """Whether `merge` needs the producer, and the consumer, to be one injective block."""
    # Layers repeat, so most pairs of kernels have been seen before.
    seen: dict[object, Kernel | None] = field(default_factory=dict[object, Kernel | None])

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if (
            not isinstance(op, relax.CallTirOp)
            or len(inputs := [*op.operands]) > merging.MAX_INPUTS
        ):
            return
        for link in dict.fromkeys(inputs):
            source = producer(link, relax.CallTirOp)
            if not source or not self.may_fuse(source, op):
                continue
            spliced = (y for x in inputs for y in (source.operands if x is link else [x]))
            if len(operands := list(dict.fromkeys(spliced))) > merging.MAX_INPUTS:
                continue
            pair, binding = self.kernels.renumbered(source, op)
            if kernel := self._fuse(source, op, pair, operands):
                call = self.kernels.call(kernel, operands, binding)
                call.location = located_at(nodes_of(source, op))
                call.optional_bytes = (op if op.optional_bytes.data else source).optional_bytes
                rewriter.replace(op, call)
                erase_dead(source, rewriter.erase)
                return

    def may_fuse(self, source: relax.CallTirOp, user: relax.CallTirOp) -> bool:
        """Fusing must repeat no work: the result has no other user, or is cheap."""
        if len(source.results) != 1 or source.parent is not user.parent:
            return False
        block, reader = map(merging.injective_block, self.kernels.renumbered(source, user)[0])
        if (self.injective[0] and not block) or (self.injective[1] and not reader):
            return False
        if all(use.operation is user for use in source.results[0].uses):
            return True
        return block is not None and self.is_cheap(block)

    def is_cheap(self, block: Block) -> bool:
        """Whether each of several readers may compute this block again."""
        return merging.only_moves(block)

    def _fuse(
        self,
        source: relax.CallTirOp,
        user: relax.CallTirOp,
        pair: Sequence[Kernel],
        operands: list[SSAValue],
    ) -> Kernel | None:
        places = {x: n for n, x in enumerate([*operands, *source.results, *user.results])}
        calls = [
            (kernel, tuple(places[x] for x in (*c.operands, *c.results)))
            for c, kernel in zip((source, user), pair, strict=True)
        ]
        if (key := tuple(calls)) not in self.seen:
            # These are the fused kernel's names, so that most buffers need no renaming.
            names = parameter_names(len(operands), len(user.results))
            names.insert(len(operands), "link")
            shared = {
                n: Buffer(names[n], p.dtype, p.shape, p.scope)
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


class ChainPattern(FusePattern):
    """Leaves apart two calls that each follow a contraction, so that more layers come out alike.

    A chain also ends at bytes. If one kernel cannot take all of it, those are the least to store.
    """

    def may_fuse(self, source: relax.CallTirOp, user: relax.CallTirOp) -> bool:
        if not super().may_fuse(source, user) or _is_bytes(source.results[0]):
            return False
        return not all(map(self._is_epilogue, (source, user)))

    def _is_epilogue(self, call: relax.CallTirOp) -> bool:
        sources = (producer(x, relax.CallTirOp) for x in call.operands if x.has_one_use())
        last = (block for x in sources if x for block in self.kernels.callee_of(x).blocks[-1:])
        return any(map(merging.is_contraction, last))


class WideningPattern(FusePattern):
    """Widens bytes in the kernel that reads them, before that could become their epilogue."""

    def may_fuse(self, source: relax.CallTirOp, user: relax.CallTirOp) -> bool:
        computed = [x for x in source.operands if producer(x, relax.CallTirOp)]
        widens = computed and all(map(_is_bytes, computed)) and not _is_bytes(source.results[0])
        return bool(widens) and super().may_fuse(source, user)

    def is_cheap(self, block: Block) -> bool:
        """Dequantizing again takes less time than writing and reading four times the bytes."""
        loads = [x for x in block.store.loads if x.dtype in dtypes.BYTES and x.buffer.size != 1]
        return len(loads) == 1 and not expr.function_calls(block.store.value)


class Fuse(ModulePass):
    """Fuses elementwise chains, makes them epilogues, and inlines what is left into its readers."""

    name = "relax-fuse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op) as kernels:
            patterns = [
                ChainPattern(kernels, _chain_elementwise, injective=(True, True)),
                FusePattern(kernels, merging.attach_epilogue, injective=(False, True)),
                FusePattern(kernels, merging.inline_producer, injective=(True, False)),
            ]
            if any(_is_bytes(x) for call in kernels.calls() for x in call.results):
                patterns.insert(1, WideningPattern(kernels, merging.inline_producer, (True, False)))
            # Consumers go first, so that both arms of a diamond are in one kernel by its top.
            for pattern in patterns:
                apply_pattern(op, pattern, reverse=True)
