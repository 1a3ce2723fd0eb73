"""Calls on PyTorch's GPU tensors, which queue on its current stream and use its allocator.

A tensor's address is read directly. Through DLPack each would cost an event and some microseconds,
and a model's weights are inputs too.
"""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.tensor import Tensor, own_array


@cache
def _element_type(dtype: object) -> np.dtype[Any]:
    return dtypes.to_numpy(str(dtype).removeprefix("torch."))


def _shared(tensor: Any) -> Any:
    if not tensor.is_cuda:
        return tensor.detach()
    tensor = tensor.contiguous()
    gpu, dtype = open_gpu(tensor.device.index), _element_type(tensor.dtype)
    return Tensor(DeviceArray(gpu, tensor.data_ptr(), tuple(tensor.shape), dtype, tensor))


def call_on_gpu(
    torch: Any, enqueue: Callable[..., list[Tensor]], names: Sequence[str], tensors: Sequence[Any]
) -> list[Any]:
    """`enqueue` is a module's. It runs on the GPU of the first tensor that is on one."""
    device = next(tensor.device for tensor in tensors if tensor.is_cuda)

    def empty(shape: Shape, dtype: str) -> Tensor:
        return _shared(torch.empty(shape, dtype=getattr(torch, dtype), device=device))

    with torch.cuda.device(device):
        inputs = dict(zip(names, map(_shared, tensors), strict=True))
        outputs = enqueue(inputs, torch.cuda.current_stream(device).cuda_stream, empty)
    return [getattr(own_array(output), "owner") for output in outputs]  # noqa: B009
