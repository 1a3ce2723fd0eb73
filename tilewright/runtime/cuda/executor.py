"""An executor that replays CUDA graphs."""

from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.stepped_entry import SteppedEntry
from tilewright.runtime.tensors.signature import Signature


class CudaGraphExecutor(Executor):
    EXPORTED = (*Executor.EXPORTED, "get_num_captures")

    def __init__(self, signature: Signature, context: CudaContext) -> None:
        super().__init__(SteppedEntry(signature, context))
        self._kernels = context.kernels
        self._kernels.capturing = True

    def get_num_captures(self) -> int:
        return self._kernels.captures
