"""From a lowered module to an object file.

This thread writes the IR of one kernel after another, and other threads compile it meanwhile, since
LLVM needs no GIL. So that they need not wait for the last pass, a kernel may be handed in early.
Its symbol is not known then, so it is written under a provisional one, and renamed at the end.
"""

import gc
import math
import re
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, Self

from tilewright import progress
from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.objects import join
from tilewright.backends.llvm.parts import Parts, merged
from tilewright.backends.llvm.support import support_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.backends.work import describe_work
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.tir import Kernel, stmt
from tilewright.dtypes import Array
from tilewright.runtime.host.threads import Crew, switching_often
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target

_PROVISIONAL = re.compile(r"@(tw_early_\d+)")


class CodeGenerator:
    """Takes kernels early through `expect`, and then the whole module through `finish`.

    It is a context manager, and none of its threads outlasts the block.
    """

    def __init__(self, target: Target) -> None:
        self._target, self._crew, self._at_work = target, Crew(), ExitStack()
        self._parts = Parts(target, self._crew)
        self._early: dict[Kernel, Module] = {}
        self._provisional: dict[Module, str] = {}

    def __enter__(self) -> Self:
        with ExitStack() as stack:
            stack.enter_context(switching_often())
            stack.enter_context(self._crew)
            self._crew.add(partial(support_object, self._target.triple))  # Cached for `finish`.
            self._at_work = stack.pop_all()
        return self

    def __exit__(self, *error: Any) -> None:
        self._at_work.__exit__(*error)

    def expect(self, kernel: Kernel) -> None:
        """Starts on a kernel that the module will probably have. A wrong guess costs only time."""
        if (kernel := _unnumbered(kernel)) not in self._early:
            symbol = f"tw_early_{len(self._early)}"
            self._early[kernel] = piece = self._write_kernel(kernel, symbol)
            self._provisional[piece] = symbol

    def finish(self, lowered: Lowered, meanwhile: Callable[[], object]) -> Artifact:
        """This thread calls `meanwhile` once all IR is written, while others still compile it."""
        target, weights = self._target, list[Array]()
        self._crew.add(lambda: weights.extend(place_weights(lowered)), cost=math.inf)
        host, pieces = self._write_the_rest(lowered)
        progress.step("compiling the last kernels")
        meanwhile()
        symbols = {old: new for new, x in pieces.items() if (old := self._provisional.get(x))}
        renamed = partial(_PROVISIONAL.sub, lambda match: f"@{symbols[match[1]]}")
        whole = merged([host, *pieces.values()])
        for symbol in symbols.values():  # The host program declares it, and now it gets defined.
            whole.declarations.pop(symbol, None)
        source = renamed(whole.text(target.triple))
        work = tuple(map(describe_work, lowered.kernels))
        self._at_work.close()  # This thread joins the crew until all is done.
        return Artifact(
            program=lowered.program,
            machine=Machine(target.text, target.triple, target.features, target.jit, interface=3),
            code=join(self._parts.objects(), lambda name: renamed(f"@{name}")[1:]),
            support=support_object(target.triple),
            weights=tuple(weights),
            source=source,
            work=work,
        )

    def _write_kernel(self, kernel: Kernel, symbol: str) -> Module:
        emit_kernel(piece := Module(), kernel, symbol, self._target)
        self._parts.add(piece)
        return piece

    def _write_the_rest(self, lowered: Lowered) -> tuple[Module, dict[str, Module]]:
        """The IR of the host program, and that of each kernel by its symbol."""
        kernels = list(map(_unnumbered, lowered.kernels))
        found = self._find_early(kernels)
        self._parts.remove(set(self._early.values()).difference(found))
        emit_host(host := Module(), lowered.program)
        self._parts.start([host], "host")
        pieces: dict[str, Module] = {}
        for kernel, entry, piece in zip(kernels, lowered.program.kernels, found, strict=True):
            progress.count(len(pieces), len(kernels))
            pieces[entry.symbol] = piece or self._write_kernel(kernel, entry.symbol)
        self._parts.flush()
        return host, pieces

    def _find_early(self, kernels: Sequence[Kernel]) -> list[Module | None]:
        """For each kernel, the IR that was written early, if any."""
        left = dict(self._early)
        exact = [left.pop(kernel, None) for kernel in kernels]
        # Writing a kernel as operations, as for `after_pass`, may have renamed its buffers.
        left = {_anonymous(kernel): piece for kernel, piece in left.items()}
        return [
            piece or (left.pop(_anonymous(kernel), None) if left else None)
            for kernel, piece in zip(kernels, exact, strict=True)
        ]


def _unnumbered(kernel: Kernel) -> Kernel:
    """The number in a kernel's name changes from pass to pass, so the code leaves it out."""
    return kernel.named(stem(kernel.name))


def _anonymous(kernel: Kernel) -> Kernel:
    """The kernel with its buffers named by position."""
    buffers = (*kernel.params, *stmt.allocations(kernel.body))
    new = {buffer: replace(buffer, name=str(n)) for n, buffer in enumerate(buffers)}
    return Kernel(kernel.name, tuple(new[x] for x in kernel.params), stmt.rename(kernel.body, new))


def generate(lowered: Lowered, target: Target) -> Artifact:
    """For a module that is lowered already. It also collects the garbage that lowering left."""
    with CodeGenerator(target) as generator:
        return generator.finish(lowered, meanwhile=partial(gc.collect, 1))
