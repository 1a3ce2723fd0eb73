"""All the state on a GPU of one run at a time."""

import contextlib

from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.memory import Block, OutOfMemory
from tilewright.runtime.cuda.weights import DeviceWeights

__all__ = ["CudaContext"]


class CudaContext:
    """Owns the storage that runs reserve, and keeps the code and the weights alive."""

    def __init__(self, code: CudaCode, weights: DeviceWeights, *, capturing: bool = False) -> None:
        """With `capturing`, launches go through CUDA graphs."""
        self._code = code
        self.program = code.program
        self.gpu = weights.gpu
        self.weights = weights
        self.functions = code.functions(self.gpu)
        self.capturing = capturing
        self.captures = 0
        self._storages: dict[object, Block] = {}

    def reserve(self, slot: object, size: int, *, keep: bool = False) -> int:
        """The address of a slot, grown to `size` bytes. Call it inside `with gpu:`."""
        block = self._storages.get(slot)
        if block is not None and 0 <= size <= block.size:
            return block.address
        # What has grown once tends to grow again, with a sequence or with each turn of a loop.
        ample = size if block is None or size < 0 else size + size // 4
        if block is not None and not keep:
            block = None
            del self._storages[slot]  # First, so that both need not fit at once.
        grown = None
        if ample > size:
            with contextlib.suppress(OutOfMemory):
                grown = Block(self.gpu, ample)
        grown = grown or Block(self.gpu, size)
        if block is not None:
            self.copy(grown.address, block.address, block.size)
        self._storages[slot] = grown
        return grown.address

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy within the device."""
        if size > 0 and target != source:
            self.gpu.api.memcpy_dtod_async(target, source, size, self.gpu.stream)
