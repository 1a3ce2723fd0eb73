"""Element types. They are spelled as NumPy spells them, in the compiler and in files."""

from functools import cache, lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
SIGNED = ("int8", "int16", "int32", "int64")
UNSIGNED = ("uint8", "uint16", "uint32", "uint64")
BYTES = ("int8", "uint8")
INTEGERS = SIGNED + UNSIGNED
ALL = ("bool", *INTEGERS, *FLOATS)


@cache
def to_numpy(dtype: str) -> np.dtype[Any]:
    if dtype == "bfloat16":
        import ml_dtypes  # Few models need it, and it slows the start of a deployed process.

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(dtype)


@lru_cache
def from_numpy(dtype: np.dtype[Any]) -> str:
    """The type's `name`, cached because NumPy computes that slowly, in Python, on every use."""
    return dtype.name


@cache
def itemsize(dtype: str) -> int:
    """Bytes of one element. A bool takes a byte, which holds 0 or 1."""
    return 2 if dtype == "bfloat16" else np.dtype(dtype).itemsize
