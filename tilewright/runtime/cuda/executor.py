"""An executor that replays CUDA graphs."""

from tilewright.runtime.cuda.entry import CudaEntry
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Signature
from tilewright.runtime.tensors.weights import Weights

__all__ = ["CudaGraphExecutor"]


class CudaGraphExecutor(Executor):
    EXPORTED = (*Executor.EXPORTED, "get_num_captures")

    def __init__(
        self, signature: Signature, weights: Weights, entry: CudaEntry, device: Device
    ) -> None:
        super().__init__(signature, weights, entry, device)
        self._context = entry.context

    def get_num_captures(self) -> int:
        return self._context.captures
