"""The native context: all the state of one run at a time."""

import ctypes
import weakref
from collections.abc import Sequence

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code, Support
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.native import abi
from tilewright.runtime.tensors.weights import Weights


class Context:
    """Owns the storage that runs reserve, and keeps the code and the weights alive."""

    def __init__(self, code: Code, weights: Weights) -> None:
        self.code = code
        self.weights = weights
        self.support = code.support()
        self.storages = (abi.Storage * code.program.storages)()
        self.native = abi.Context(
            weights=ctypes.addressof(weights.table),
            storages=ctypes.addressof(self.storages),
            reserve=self.support.reserve_address,
            launch=self.support.launch_address,
            pool=self.support.pool,
            threads=num_threads(),
        )
        self.address = ctypes.addressof(self.native)
        blocks = [*self.storages, self.native.scratch]
        # Not at exit: a daemon thread may still be in the middle of a run.
        weakref.finalize(self, _release, self.support, blocks).atexit = False

    def can_allocate(self, size: int) -> bool:
        """Whether the machine has this much memory to give, and not merely to promise."""
        probe = abi.Storage()
        granted = self.support.reserve(ctypes.byref(probe), min(size, 2**63 - 1), 0)
        self.support.release(ctypes.byref(probe))
        return granted is not None

    def error(self, index: int, values: Sequence[int]) -> Error:
        """One of the program's messages, filled in."""
        return Error(self.code.program.message(index, values))

    def failure(self, status: int) -> Error:
        """Why an entry returned `status`."""
        if status == abi.NO_SCRATCH:
            return Error(
                f"cannot allocate scratch space for {self.native.threads} threads; use smaller "
                "inputs, or fewer threads with TILEWRIGHT_NUM_THREADS"
            )
        return self.error(self.native.error, self.native.error_values)


def _release(support: Support, blocks: Sequence[abi.Storage]) -> None:
    for block in blocks:
        support.release(ctypes.byref(block))
