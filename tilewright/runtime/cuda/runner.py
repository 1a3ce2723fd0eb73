"""Calls a CUDA program's functions from any number of threads."""

from __future__ import annotations

import copy
from collections import defaultdict
from collections.abc import Mapping, Sequence

from tilewright.dtypes import Array
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.context import CudaContext
from tilewright.runtime.cuda.entry import CudaEntry
from tilewright.runtime.cuda.weights import DeviceWeights
from tilewright.runtime.execution.interpreter import Observer
from tilewright.runtime.tensors.buffers import Buffer, device_of
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import Device, cuda, usable
from tilewright.runtime.tensors.signature import Signature, borrowed, overload, typed
from tilewright.runtime.tensors.tensor import Tensor
from tilewright.runtime.tensors.weights import Weights

__all__ = ["CudaRunner"]

_Lent = tuple[CudaContext, dict[Signature, CudaEntry]]


class CudaRunner:
    """The GPU's counterpart of `Runner`. A call runs where its first tensor on a GPU is."""

    def __init__(self, code: CudaCode, weights: Weights) -> None:
        self.code = code
        self.weights = weights
        self.signatures = {f.name: Signature(f) for f in code.program.functions}
        self._device: Device | None = None
        self._uploads: dict[Device, DeviceWeights] = {}
        self._idle: defaultdict[Device, list[_Lent]] = defaultdict(list)

    def on(self, device: Device, *, stepping: bool = False) -> CudaRunner:
        """A runner that uses only one GPU, and shares all memory with this. Each one steps."""
        runner = copy.copy(self)
        runner._device = device
        return runner

    def run(self, signature: Signature, inputs: Mapping[str, object]) -> list[Array]:
        return [array.numpy() for array in self._call(signature, signature.in_order(inputs))]

    def call_with_tensors(self, signature: Signature, *tensors: object) -> tuple[Tensor, ...]:
        signature = overload(self.signatures, signature, len(tensors))
        return tuple(map(Tensor, self._call(signature, tensors)))

    def entry(
        self,
        signature: Signature,
        weights: Weights,
        device: Device,
        observer: Observer | None = None,
        *,
        capturing: bool = False,
    ) -> CudaEntry:
        """For an executor, with its own context and table of weights."""
        shared = self._uploaded(device)
        own = DeviceWeights(shared.gpu, weights, shared)
        return CudaEntry(signature, CudaContext(self.code, own, capturing=capturing), observer)

    def _call(self, signature: Signature, values: Sequence[object]) -> list[DeviceArray]:
        arrays = _checked(signature, values)
        on_gpu = (device_of(array) for array in arrays if isinstance(array, DeviceArray))
        device = self._device or next(on_gpu, cuda(0))
        idle = self._idle[device]
        try:
            lent: _Lent = idle.pop()
        except IndexError:
            self.weights.require_all()
            lent = CudaContext(self.code, self._uploaded(device)), {}
        try:
            context, entries = lent
            if signature not in entries:
                entries[signature] = CudaEntry(signature, context)
            return entries[signature].call(arrays)
        finally:
            idle.append(lent)

    def _uploaded(self, device: Device) -> DeviceWeights:
        gpu = open_gpu(usable(device).index)
        return self._uploads.setdefault(device, DeviceWeights(gpu, self.weights))


def _checked(signature: Signature, values: Sequence[object]) -> list[Buffer]:
    signature.check_count(len(values))
    infos = signature.function.inputs
    arrays = [
        borrowed(info, value, "argument", written=True) if info.written else typed(info, value)
        for info, value in zip(infos, values)
    ]
    for index, info in enumerate(infos):
        if info.written:
            signature.check_apart(index, arrays)
    return arrays
