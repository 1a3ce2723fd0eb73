"""An executor that makes its CUDA graphs at the first run, and counts them."""

from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.cuda.entry import new_entry
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.host.interrupts import has_loop
from tilewright.runtime.tensors.signature import Signature


class CudaGraphExecutor(Executor):
    EXPORTED = (*Executor.EXPORTED, "get_num_captures")

    def __init__(self, signature: Signature, context: CudaContext) -> None:
        super().__init__(new_entry(signature, context))
        self._host = context.host() if context.code.host else None
        if self._host:
            # In a loop, arguments may differ at every turn, so only those that recur are kept.
            self._host.whole.eager = not has_loop(signature.function)

    def get_num_captures(self) -> int:
        return self._host.whole.captures if self._host else 0
