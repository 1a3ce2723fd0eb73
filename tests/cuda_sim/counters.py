"""Reads what the stand-in driver counts of each kernel's use of memory, under `CUDA_SIM_COUNT`."""

import ctypes
from dataclasses import astuple, dataclass

SECTOR_BYTES = 32


@dataclass(frozen=True)
class Counts:
    """Totals over launches. A request is one load or store instruction of one warp."""

    launches: int = 0
    global_requests: int = 0
    used_bytes: int = 0
    """The distinct bytes of global memory that each request names."""
    fetched_bytes: int = 0
    """The whole sectors that those bytes lie in."""
    fewest_passes: int = 0
    """The passes over shared memory's banks that the requests would take with no conflict."""
    passes: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*(a + b for a, b in zip(astuple(self), astuple(other), strict=True)))

    @property
    def used_share(self) -> float:
        return self.used_bytes / self.fetched_bytes if self.fetched_bytes else 1.0

    @property
    def conflict_overhead(self) -> float:
        return self.passes / self.fewest_passes - 1 if self.fewest_passes else 0.0

    @property
    def traffic(self) -> int:
        """Sectors and passes together, as a rough measure of a kernel's work."""
        return self.fetched_bytes // SECTOR_BYTES + self.passes


def take_counts() -> dict[str, Counts]:
    """The counts of each kernel that has finished since the last call, by its name.

    A real driver has none.
    """
    if (take := getattr(ctypes.CDLL("libcuda.so.1"), "cuda_sim_take_counts", None)) is None:
        return {}
    take.restype = ctypes.c_char_p
    lines = map(str.split, take().decode().splitlines())
    return {name: Counts(*map(int, numbers)) for name, *numbers in lines}
