"""All the state on a GPU of one run at a time."""

import contextlib
import secrets

from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.weights import DeviceWeights
from tilewright.runtime.tensors.cuda.memory import Block, OutOfMemory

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
        self._draws, self._entropy = 0, secrets.randbits(64)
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

    def draw(self, target: int) -> None:
        """Queue the writing of a `Draw`'s two numbers. A fill needs no host memory kept alive."""
        for index, bits in enumerate((self._draws, self._entropy)):
            for half in (0, 1):
                word, address = bits >> 32 * half & 0xFFFFFFFF, target + 8 * index + 4 * half
                self.gpu.api.memset_d32_async(address, word, 1, self.gpu.stream)
        self._draws += 1

    def copy(self, target: int, source: int, size: int) -> None:
        """Queue a copy within the device."""
        if size > 0 and target != source:
            self.gpu.api.memcpy_dtod_async(target, source, size, self.gpu.stream)
