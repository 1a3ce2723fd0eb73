"""DLPack for host arrays. NumPy does the work, and bfloat16, which it lacks, passes as uint16."""

import ctypes
from collections.abc import Generator
from contextlib import contextmanager
from types import SimpleNamespace
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.tensors.device import DLPACK_TYPES, Device

_UINT, _BFLOAT = 1, 4
HOST = (DLPACK_TYPES["cpu"], 0)
# Pinned memory is the host's, and managed memory counts as its GPU's.
_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}

# The byte offset of the `DLTensor` in each kind of capsule, and those of two of its fields.
_TENSOR_OFFSETS = {b"dltensor": 0, b"dltensor_versioned": 32}
_DEVICE_OFFSET, _TYPE_CODE_OFFSET = 8, 20
_FLAGS_OFFSET, _IS_COPIED = 24, 2  # In a `DLManagedTensorVersioned`.

_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _tensor_in(capsule: object) -> int:
    for name, offset in _TENSOR_OFFSETS.items():
        if _capsule_is(capsule, name):
            return _capsule_pointer(capsule, name) + offset
    raise TypeError("it has no __dlpack__ method, and is not an unused DLPack capsule")


def _type_code(capsule: object) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(_tensor_in(capsule) + _TYPE_CODE_OFFSET)


def device_of(capsule: object) -> "ctypes.Array[ctypes.c_int32]":
    """The device's type and index, in the capsule's own memory."""
    return (ctypes.c_int32 * 2).from_address(_tensor_in(capsule) + _DEVICE_OFFSET)


def to_capsule(array: Array, **options: Any) -> object:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def as_copy(capsule: object) -> object:
    """Tells the consumer that nobody else has the memory. Before DLPack 1.0 there is no flag."""
    if _capsule_is(capsule, name := b"dltensor_versioned"):
        flags = ctypes.c_uint64.from_address(_capsule_pointer(capsule, name) + _FLAGS_OFFSET)
        flags.value |= _IS_COPIED
    return capsule


def locate(source: Any, what: str) -> Device:
    """Where the memory of a DLPack producer or capsule is."""
    with refusals(source, what):
        if hasattr(source, "__dlpack_device__"):
            kind, index = map(int, source.__dlpack_device__())
        else:
            kind, index = HOST if hasattr(source, "__dlpack__") else device_of(source)
    if kind not in _KINDS:
        raise Error(f"{what} is on a device of DLPack type {kind}; copy it to the CPU first")
    return Device(_KINDS[kind], index)


def to_array(source: Any, what: str) -> Array:
    """An array over the host memory of a DLPack producer or capsule, which it keeps alive."""
    with refusals(source, what):
        return consume(export(source))


def export(source: Any, **options: object) -> object:
    if not hasattr(source, "__dlpack__"):
        return source
    try:
        return source.__dlpack__(max_version=(1, 0), **options)
    except TypeError:  # A producer from before DLPack 1.0.
        return source.__dlpack__(**options)


def consume(capsule: object) -> Array:
    """An array over a capsule's memory. NumPy takes only producers, so the capsule gets one."""
    producer: Any = SimpleNamespace(__dlpack__=lambda **_: capsule)  # pyright: ignore[reportUnknownLambdaType]
    code = _type_code(capsule)
    if code.value != _BFLOAT:
        return np.from_dlpack(producer)
    code.value = _UINT
    return np.from_dlpack(producer).view(dtypes.to_numpy("bfloat16"))


@contextmanager
def refusals(source: object, what: str) -> Generator[None]:
    """Turns what a producer or NumPy raises into an `Error`."""
    try:
        yield
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"cannot share the memory of {what}, a {type(source).__name__}: {error}; pass a "
            "tw.Tensor, a NumPy array or a plain tensor of another library"
        ) from None
