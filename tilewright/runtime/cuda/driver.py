"""Finds the CUDA driver and its devices."""

import ctypes
import importlib
from functools import cache
from typing import Any

from tilewright.errors import Error

__all__ = ["architecture"]


@cache
def _pycuda() -> Any:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        raise Error("there is no CUDA driver (libcuda.so.1); install NVIDIA's driver") from None
    try:
        api = importlib.import_module("pycuda.driver")
    except ImportError:
        raise Error("pycuda is missing; run pip install 'tilewright[cuda]'") from None
    try:
        api.init()
    except api.Error as error:
        raise Error(f"the CUDA driver cannot start ({error}); check nvidia-smi") from None
    return api


def architecture(index: int = 0) -> str:
    """Of one GPU, such as `sm_90`."""
    api = _pycuda()
    if not 0 <= index < api.Device.count():
        raise Error(f"there is no device cuda:{index}; check nvidia-smi")
    return "sm_{}{}".format(*api.Device(index).compute_capability())
