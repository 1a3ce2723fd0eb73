"""What the compiler hands to the runtime."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilewright.dtypes import Array
from tilewright.runtime.program.program import Program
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
    weights: tuple[Array, ...]
    """One contiguous array for each of `program.weights`."""
    source: str
    work: Sequence[Work] = ()
    """One for each of `program.kernels`, or none. Only profiling reads it."""
    host: bytes = b""
    """For CUDA, an object file with the host program and its support code. Version 1 had none."""
