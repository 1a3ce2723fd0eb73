"""Tells whether memory has changed, in one parallel pass over it and without keeping a copy.

Each row of 4 KB is reduced to the sum of its 32-bit words times random 32-bit keys, modulo 2^64.
A change to one word of a row always changes the sum. Any other change leaves it as it was for at
most one in 2^32 − 1 choices of the keys, which each process draws for itself.
"""

import ctypes
from functools import cache

import numpy as np

from tilewright.compiler import driver
from tilewright.runtime.execution.functions import Function
from tilewright.runtime.host.memory import view_at

_WORDS = 512
_ROW_BYTES = 8 * _WORDS
# Below this size, copying and comparing the bytes is quicker than calling the kernel.
_LEAST_BYTES = 64 << 10
_KEYS = np.random.default_rng().integers(1, 1 << 32, (2, _WORDS))

# Masking the keys lets LLVM multiply 32 by 32 bits, for which vector units have an instruction.
_KERNEL = f"""
tir.func @sums(
  %x: !tir.buffer<[n, {_WORDS}], i64>,
  %keys: !tir.buffer<[2, {_WORDS}], i64>,
  %y: !tir.buffer<[n], i64>
) {{
  tir.block "y" spatial(%i < n) reduce(%k < {_WORDS}) {{
    %mask = arith.constant 4294967295 : i64
    %half = arith.constant 32 : i64
    %pair = tir.load %x[%i, %k]
    %low = arith.andi %pair, %mask : i64
    %high = arith.shrui %pair, %half : i64
    %key0 = tir.load %keys[0, %k]
    %key1 = tir.load %keys[1, %k]
    %a = arith.andi %key0, %mask : i64
    %b = arith.andi %key1, %mask : i64
    %p = arith.muli %low, %a : i64
    %q = arith.muli %high, %b : i64
    %sum = arith.addi %p, %q : i64
    tir.store add %sum, %y[%i]
  }}
}}
"""


@cache
def _sums() -> Function:
    return driver.build(_KERNEL)["sums"]


def memory_digest(start: int, size: int) -> bytes:
    """A digest of `size` bytes at a host address. It is comparable only within this process."""
    if size < _LEAST_BYTES:
        return ctypes.string_at(start, size)
    head = -start % 8
    rows, tail = divmod(size - head, _ROW_BYTES)
    sums = np.empty(rows, np.int64)
    _sums()(view_at(start + head, (rows, _WORDS), np.int64), _KEYS, sums)
    ends = ctypes.string_at(start, head) + ctypes.string_at(start + size - tail, tail)
    return ends + sums.tobytes()
