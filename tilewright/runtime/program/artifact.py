"""What the compiler hands to the runtime."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.dtypes import Array
from tilewright.runtime.program.program import ADDED_LATER, Program, WeightInfo
from tilewright.runtime.program.work import Work


@dataclass(frozen=True)
class Machine:
    """What the code was compiled for."""

    target: str
    """The target as the user would spell it."""
    triple: str
    features: tuple[str, ...]
    """The CPU features that the code may use, by LLVM's names."""
    jit: str = "orcjit"
    gpu: str = ""
    """For CUDA, the architecture, such as `sm_90`. Then `triple` is the host's."""
    interface: int = field(default=1, metadata=ADDED_LATER)
    """The format version that defined how its kernels use threads on the CPU: 1 or 3."""


@dataclass(frozen=True)
class Artifact:
    program: Program
    machine: Machine
    code: bytes
    """A position-independent object file with the kernels and the host program, or a cubin."""
    support: bytes
    """An object file with the thread pool and the allocator. A process loads only one.

    For CUDA it is the PTX of the kernels, for GPUs that are newer than the cubin.
    """
    weights: Sequence[Array]
    """One contiguous array for each of `stored`, or none."""
    source: str
    work: Sequence[Work] = ()
    """One for each of `program.kernels`, or none. Only profiling reads it."""
    host: bytes = b""
    """For CUDA, an object file with the host program and its support code. Version 1 had none."""
    levels: Levels | None = None
    """For several CPU levels. Then the program and the code above are those of one of them."""

    @property
    def stored(self) -> tuple[WeightInfo, ...]:
        """The weights that files and `get_params` hold."""
        return self.levels.weights if self.levels else self.program.weights

    @property
    def target(self) -> str:
        """As it was given to the compiler, with all its levels."""
        return self.levels.target if self.levels else self.machine.target


@dataclass(frozen=True)
class Level:
    """The code for one CPU level, and where the weights that it reads come from."""

    artifact: Artifact
    """It has no weights or levels."""
    sources: tuple[int, ...]
    """For each of its program's weights, the index of a stored weight, or `~n` for output `n` of
    `packing`."""
    packing: Level | None = None
    """Its one function takes no inputs, and reads only stored weights."""


@dataclass(frozen=True)
class Levels:
    target: str
    weights: tuple[WeightInfo, ...]
    each: tuple[Level, ...]
    """The best first."""

    def parts(self) -> list[Artifact]:
        """All of the code."""
        return [x.artifact for level in self.each for x in (level, level.packing) if x]

    def level_of(self, artifact: Artifact) -> Level:
        return next(x for x in self.each if x.artifact.machine == artifact.machine)
