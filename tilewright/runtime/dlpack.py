"""DLPack for host arrays. NumPy does the work, and bfloat16, which it lacks, passes as uint16."""

import ctypes
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.device import DLPACK_TYPES

_UINT, _BFLOAT = 1, 4
_HOST = (DLPACK_TYPES["cpu"], 0)
_PINNED_HOST_TYPE = 3

# Where `DLTensor.dtype.code` lies in the structure behind each kind of unused capsule.
_TYPE_CODE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 32 + 20}

_capsule_is = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: object) -> ctypes.c_uint8:
    for name, offset in _TYPE_CODE_OFFSETS.items():
        if _capsule_is(capsule, name):
            return ctypes.c_uint8.from_address(_capsule_pointer(capsule, name) + offset)
    raise TypeError("it has no __dlpack__ method, and is not an unused DLPack capsule")


class _Producer:
    """Hands NumPy a capsule that has already been made."""

    def __init__(self, capsule: object) -> None:
        self._capsule = capsule

    def __dlpack__(self, **_: object) -> Any:
        return self._capsule


def to_capsule(array: Array, **options: Any) -> object:
    if array.dtype.name != "bfloat16":
        return array.__dlpack__(**options)
    capsule = array.view(np.uint16).__dlpack__(**options)
    _type_code(capsule).value = _BFLOAT
    return capsule


def to_array(source: Any, what: str) -> Array:
    """An array over the memory of a DLPack producer or capsule, which it keeps alive."""
    if hasattr(source, "__dlpack_device__"):
        kind, index = map(int, source.__dlpack_device__())
        if kind not in (_HOST[0], _PINNED_HOST_TYPE):
            names = {number: name for name, number in DLPACK_TYPES.items()}
            place = f"{names.get(kind, f'DLPack type {kind}')}:{index}"
            raise Error(f"{what} is on the device {place}; copy it to the CPU first")
    try:
        capsule = _export(source) if hasattr(source, "__dlpack__") else source
        code = _type_code(capsule)
        if code.value != _BFLOAT:
            return np.from_dlpack(_Producer(capsule))
        code.value = _UINT
        return np.from_dlpack(_Producer(capsule)).view(dtypes.to_numpy("bfloat16"))
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        raise Error(
            f"cannot share the memory of {what}, a {type(source).__name__}: {error}; pass a "
            "tw.Tensor, a NumPy array or a plain tensor of another library"
        ) from None


def _export(source: Any) -> object:
    try:
        return source.__dlpack__(max_version=(1, 0))
    except TypeError:  # A producer from before DLPack 1.0.
        return source.__dlpack__()
