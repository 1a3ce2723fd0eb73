"""From a lowered module to an object file.

The code is cut into parts of a few kernels. Other threads compile each part as soon as its IR is
written, since LLVM needs no GIL. Kernels may be handed in while the passes still run. The cuts
depend only on the code, so the file is the same for any number of threads.
"""

import gc
import math
import re
import sys
from collections.abc import Callable, Generator, Iterable, Set
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

from tilewright import progress
from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.machine import compile_ir
from tilewright.backends.llvm.objects import join
from tilewright.backends.llvm.support import support_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.backends.work import describe_work
from tilewright.dialects.relax.kernels import stem
from tilewright.dialects.tir import Kernel
from tilewright.dtypes import Array
from tilewright.runtime.host.threads import Crew
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target

# Setting LLVM up for a part takes as long as compiling 200 instructions, so parts are several times
# that size. Much larger ones would leave threads idle at the end.
_PART_INSTRUCTIONS = 1500
# So many parts at the start are smaller, since the other threads are idle until they have one.
_SMALL_PARTS = 4

_SWITCH_SECONDS = 0.00005
_ALIAS = re.compile(r"@(tw_early_\d+)")


@contextmanager
def _switching_often() -> Generator[None]:
    """Has Python hand the GIL over sooner. LLVM's threads would wait 5 ms for it at each return."""
    with ExitStack() as stack:
        if (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:  # Not if another compile set it.
            stack.callback(sys.setswitchinterval, usual)
            sys.setswitchinterval(_SWITCH_SECONDS)
        yield


@dataclass(eq=False)
class _Piece:
    """The IR of one kernel or of the host program."""

    ir: Module = field(default_factory=Module)
    alias: str = ""
    """For a kernel that was written before its symbol was known, the name that stands for that."""


@dataclass
class _Part:
    pieces: list[_Piece]
    code: bytes = b""


def _text(pieces: Iterable[_Piece], target: Target, defined: Iterable[str] = ()) -> str:
    """`defined` has the symbols that the pieces define under an alias."""
    whole = Module()
    for piece in pieces:
        whole.absorb(piece.ir)
    for symbol in defined:
        whole.declarations.pop(symbol, None)
    return whole.text(target.triple)


class CodeGenerator:
    """Takes kernels in advance through `expect`, and then the whole module through `finish`."""

    def __init__(self, target: Target, crew: Crew, ending: ExitStack) -> None:
        self._target, self._crew, self._ending = target, crew, ending
        self._expected: dict[Kernel, _Piece] = {}
        self._waiting: list[_Piece] = []
        self._parts: list[_Part] = []

    def expect(self, kernel: Kernel) -> None:
        """Starts on a kernel that the module will probably have. A wrong guess costs only time."""
        if (key := _unnumbered(kernel)) not in self._expected:
            piece = self._expected[key] = _Piece(alias=f"tw_early_{len(self._expected)}")
            emit_kernel(piece.ir, key, piece.alias, self._target)
            self._add(piece)

    def _add(self, piece: _Piece) -> None:
        self._waiting.append(piece)
        enough = _PART_INSTRUCTIONS * min(len(self._parts) / _SMALL_PARTS, 1)
        if sum(x.ir.instructions for x in self._waiting) >= enough:
            self._start_part(self._waiting)
            self._waiting = []

    def _start_part(self, pieces: list[_Piece]) -> None:
        part, target = _Part(pieces), self._target
        self._parts.append(part)

        def run() -> None:
            part.code = compile_ir(_text(part.pieces, target), target.triple, target.features)

        self._crew.add(run, cost=sum(x.ir.instructions for x in part.pieces))

    def _drop(self, unused: Set[_Piece]) -> None:
        """Forgets wrong guesses. The kernels that shared a part with one are compiled again."""
        spoiled = [part for part in self._parts if not unused.isdisjoint(part.pieces)]
        self._parts = [part for part in self._parts if unused.isdisjoint(part.pieces)]
        pieces, self._waiting = [*self._waiting, *(x for part in spoiled for x in part.pieces)], []
        for piece in pieces:
            if piece not in unused:
                self._add(piece)

    def _write(self, lowered: Lowered) -> list[_Piece]:
        """The host program's piece and then each kernel's."""
        keys = list(map(_unnumbered, lowered.kernels))
        found = [self._expected.pop(key, None) for key in keys]
        self._drop(set(self._expected.values()))
        pieces = [host := _Piece()]
        emit_host(host.ir, lowered.program)
        self._start_part([host])  # Alone, since it needs no optimization.
        for key, entry, piece in zip(keys, lowered.program.kernels, found, strict=True):
            progress.count(len(pieces) - 1, len(keys))
            if piece is None:
                piece = _Piece()
                emit_kernel(piece.ir, key, entry.symbol, self._target)
                self._add(piece)
            pieces.append(piece)
        if self._waiting:
            self._start_part(self._waiting)
        return pieces

    def finish(self, lowered: Lowered, meanwhile: Callable[[], object]) -> Artifact:
        """This thread calls `meanwhile` once all IR is written, while others still compile it."""
        target, weights = self._target, list[Array]()
        self._crew.add(lambda: weights.extend(place_weights(lowered)), cost=math.inf)
        pieces = self._write(lowered)
        pairs = zip(pieces[1:], lowered.program.kernels, strict=True)
        symbols = {piece.alias: entry.symbol for piece, entry in pairs if piece.alias}
        renamed = partial(_ALIAS.sub, lambda match: f"@{symbols[match[1]]}")
        progress.step("compiling the last kernels")
        meanwhile()
        source = renamed(_text(pieces, target, symbols.values()))
        work = tuple(map(describe_work, lowered.kernels))
        self._ending.close()
        return Artifact(
            program=lowered.program,
            machine=Machine(target.text, target.triple, target.features, target.jit, interface=3),
            code=join([part.code for part in self._parts], lambda name: renamed(f"@{name}")[1:]),
            support=support_object(target.triple),
            weights=tuple(weights),
            source=source,
            work=work,
        )


def _unnumbered(kernel: Kernel) -> Kernel:
    """The number in a kernel's name changes from pass to pass, so the code leaves it out."""
    return kernel.named(stem(kernel.name))


@contextmanager
def generating(target: Target) -> Generator[CodeGenerator]:
    """No thread of the generator outlasts the block."""
    with ExitStack() as ending:
        ending.enter_context(_switching_often())
        crew = ending.enter_context(Crew())
        crew.add(partial(support_object, target.triple))  # It is cached for `finish`.
        yield CodeGenerator(target, crew, ending)


def generate(lowered: Lowered, target: Target) -> Artifact:
    """For a module that is lowered already. It also collects the garbage that lowering left."""
    with generating(target) as generator:
        return generator.finish(lowered, meanwhile=partial(gc.collect, 1))
