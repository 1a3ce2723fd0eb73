"""Gathers pieces of LLVM IR into parts, each of which a crew's thread compiles to an object file.

The cuts depend only on the pieces and their order, so they are the same for any number of threads.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass

from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.machine import CodeKind, compile_ir
from tilewright.runtime.host.threads import Crew
from tilewright.target import Target

# Setting LLVM up for a part takes as long as compiling 200 instructions, so parts are several times
# that size. Much larger ones would leave threads idle at the end.
_PART_INSTRUCTIONS = 1500
# So many parts at the start are smaller, since the other threads are idle until they have one.
_SMALL_PARTS = 4


def merged(pieces: Iterable[Module]) -> Module:
    whole = Module()
    for piece in pieces:
        whole.absorb(piece)
    return whole


@dataclass
class _Part:
    pieces: list[Module]
    code: bytes = b""


class Parts:
    def __init__(self, target: Target, crew: Crew) -> None:
        self._target, self._crew = target, crew
        self._waiting: list[Module] = []
        self._started: list[_Part] = []

    def add(self, piece: Module) -> None:
        """The piece waits until there are enough for a part."""
        self._waiting.append(piece)
        enough = _PART_INSTRUCTIONS * min(len(self._started) / _SMALL_PARTS, 1)
        if sum(x.instructions for x in self._waiting) >= enough:
            self.flush()

    def flush(self) -> None:
        if self._waiting:
            self.start(self._waiting)
            self._waiting = []

    def start(self, pieces: list[Module], kind: CodeKind = "kernels") -> None:
        """Has these pieces compiled as one part."""
        part, triple = _Part(pieces), self._target.triple
        self._started.append(part)

        def run() -> None:
            part.code = compile_ir(merged(pieces).text(triple), triple, self._target.features, kind)

        self._crew.add(run, cost=sum(x.instructions for x in pieces))

    def remove(self, unused: Set[Module]) -> None:
        """The pieces that shared a part with one of these are compiled again."""
        spoiled = [part for part in self._started if not unused.isdisjoint(part.pieces)]
        self._started = [part for part in self._started if unused.isdisjoint(part.pieces)]
        pieces, self._waiting = [*self._waiting, *(x for part in spoiled for x in part.pieces)], []
        for piece in pieces:
            if piece not in unused:
                self.add(piece)

    def objects(self) -> list[bytes]:
        """The crew must have finished."""
        return [part.code for part in self._started]
