"""Shares device memory with other libraries, by DLPack and by `__cuda_array_interface__`.

NumPy makes and reads the DLPack structures for us, through arrays whose data pointer is a GPU's
address. Reading an element of one would crash. NumPy never does, and none leaves this file.
"""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.host.memory import address
from tilewright.runtime.tensors import dlpack
from tilewright.runtime.tensors.cuda.array import DeviceArray
from tilewright.runtime.tensors.cuda.driver import Gpu, bindings, checked, open_gpu
from tilewright.runtime.tensors.device import DLPACK_TYPES

_LEGACY_STREAM = 1
"""How both protocols name the default stream, whose handle is 0."""


def to_interface(array: DeviceArray) -> dict[str, object]:
    """Waits for our stream, so that the consumer may use the array on any stream of its own."""
    array.gpu.synchronize()
    array.mark_shared()
    return {
        "version": 3,
        "shape": array.shape,
        "typestr": array.dtype.str,
        "data": (array.address if array.nbytes else 0, not array.writeable),
        "strides": None,
        "stream": None,
    }


def to_capsule(
    array: DeviceArray,
    *,
    stream: int | None = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> object:
    place = (DLPACK_TYPES["cuda"], array.gpu.index)
    if dl_device is not None and tuple(dl_device) != place:
        if copy is False or tuple(dl_device) != dlpack.HOST:
            raise BufferError(f"a tensor on {array.gpu} cannot be shared with device {dl_device}")
        return dlpack.as_copy(dlpack.to_capsule(array.numpy(), max_version=max_version))
    if copy:
        array = DeviceArray.empty(array.gpu, array.shape, array.dtype).copy_from(array)
    interface = to_interface(array) | {"data": (array.address, not array.writeable)}
    keeper = SimpleNamespace(__array_interface__=interface, array=array)
    capsule = dlpack.to_capsule(np.asarray(keeper).view(array.dtype), max_version=max_version)
    dlpack.device_of(capsule)[:] = place
    return dlpack.as_copy(capsule) if copy else capsule


def _as_current(source: object, gpu: Gpu) -> AbstractContextManager[object]:
    """A library exports from its current device only. PyTorch keeps its own note of which."""
    torch = sys.modules.get("torch")
    if torch and isinstance(source, torch.Tensor):
        return torch.cuda.device(gpu.index)
    return gpu


def from_capsule(source: Any, index: int, what: str, stream: int | None = None) -> DeviceArray:
    """From a DLPack producer or capsule. A producer makes `stream`, or ours, wait for its own."""
    gpu = open_gpu(index)
    stream = gpu.stream.handle if stream is None else stream or _LEGACY_STREAM
    with dlpack.refusals(source, what):
        with _as_current(source, gpu):
            capsule = dlpack.export(source, stream=stream)
        place = dlpack.device_of(capsule)
        original, place[:] = place[:], dlpack.HOST
        try:
            # In a closure, so that no traceback or debugger prints its elements.
            held = _hidden(dlpack.consume(capsule))
        finally:
            place[:] = original
    return _adopt(gpu, held, what)


def from_interface(source: Any, what: str, consumer: int | None = None) -> DeviceArray:
    """Waits for the stream that the producer names, unless that is the `consumer` stream."""
    with dlpack.refusals(source, what):
        described = source.__cuda_array_interface__
        if described.get("mask") is not None:
            raise ValueError("it has a mask")
        interface = {key: described.get(key) for key in ("shape", "typestr", "data", "strides")}
        start = interface["data"][0]
        interface["data"] = (start or 1, interface["data"][1])  # NumPy refuses a null pointer.
        keeper = SimpleNamespace(__array_interface__={**interface, "version": 3}, source=source)
        held = _hidden(np.asarray(keeper))
    driver, index = bindings(), 0
    if held().size:
        attribute = driver.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
        index = checked(
            f"find the memory of {what}", driver.cuPointerGetAttribute(attribute, start)
        )
    gpu = open_gpu(int(index))
    stream = described.get("stream")  # 1 and 2 are the driver's own names for default ones.
    if stream and stream != (_LEGACY_STREAM if consumer == 0 else consumer):
        with gpu:
            checked(f"wait for the stream of {what}", driver.cuStreamSynchronize(stream))
    return _adopt(gpu, held, what)


def _hidden(array: Array) -> Callable[[], Array]:
    return lambda: array


def _adopt(gpu: Gpu, held: Callable[[], Array], what: str) -> DeviceArray:
    shape, dtype, flags = held().shape, held().dtype, held().flags
    if not (flags.c_contiguous and dtype.isnative):
        raise Error(
            f"{what} is on {gpu}, so it must be contiguous in row-major order and in native byte "
            "order; make such a copy, as with PyTorch's contiguous()"
        )
    if not held().size:  # It may have no address at all.
        return DeviceArray.empty(gpu, shape, dtype)
    return DeviceArray(gpu, address(held()), shape, dtype, held, writeable=flags.writeable)
