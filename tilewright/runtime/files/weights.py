"""Readers for files of named tensors: safetensors, and apache-tvm's two formats.

Arrays are views of the slices that they were read from, where those need no decoding. A malformed
file raises `ValueError`, for the caller to name the file.
"""

import hashlib
import math
import os
import stat
import struct
from pathlib import Path
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.files.contents import Contents, FileContents, memory_file

_SAFETENSORS_TYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
}
_DLPACK_KINDS = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 6: "bool"}

TVM_PARAMS_MAGIC = struct.pack("<Q", 0xF7E58D4F05049CB7)
_TVM_TENSOR_MAGIC = 0xDD5E40F096B4A13F
_HASHED_TOGETHER = 1 << 20


def file_contents(path: Path) -> Contents:
    with path.open("rb") as file:
        if stat.S_ISREG(os.fstat(file.fileno()).st_mode):
            return FileContents(file.fileno())
        return memoryview(bytearray(file.read()))  # A pipe can be read only once, in order.


def _array(name: str, data: Contents, start: Any, size: Any, dtype: Any, shape: Any) -> Array:
    if dtype not in dtypes.ALL:
        raise ValueError(
            f"{name!r} has the element type {dtype}; convert it to one of {', '.join(dtypes.ALL)}"
        )
    if not all(type(number) is int and number >= 0 for number in (start, size, *shape)):
        raise ValueError(f"{name!r} has an impossible shape or place")
    if size != math.prod(shape) * dtypes.itemsize(dtype):
        raise ValueError(f"{name!r} has {size} bytes, which do not make {dtype}{list(shape)}")
    if start + size > len(data):
        raise ValueError(f"it is truncated: {name!r} runs past its end")
    return np.frombuffer(data[start : start + size], dtypes.to_numpy(dtype)).reshape(shape)


def read_safetensors(data: Contents) -> dict[str, Array]:
    start = 8 + int.from_bytes(data[:8], "little")
    if bytes(data[8:9]) != b"{":
        raise ValueError("it is not in the safetensors format")
    if start > len(data):
        raise ValueError("it is truncated: its header runs past its end")
    arrays: dict[str, Array] = {}
    for name, code, shape in _safetensors_entries(data[:start], len(data)):
        dtype = _SAFETENSORS_TYPES.get(code, code)
        size = math.prod(shape) * dtypes.itemsize(dtype) if dtype in dtypes.ALL else 0
        arrays[name] = _array(name, data, start, size, dtype, shape)
        start += size
    return arrays


def _safetensors_entries(header: memoryview, size: int) -> list[tuple[str, str, list[int]]]:
    """Each tensor's name, type and shape, in the order in which they fill the rest of the file.

    The library parses only files, and would copy each tensor twice. So it gets a file in memory
    that has the header, and a hole in place of the tensors.
    """
    import safetensors  # A process that loads no parameters does without it.

    with open(memory_file(), "wb") as file:
        file.write(header)
        file.truncate(size)
        try:
            parsed: Any = safetensors.safe_open(f"/proc/self/fd/{file.fileno()}", "numpy")
        except safetensors.SafetensorError as error:
            raise ValueError(f"it is truncated, or its header is malformed ({error})") from None
    entries = ((name, parsed.get_slice(name)) for name in parsed.offset_keys())
    return [(name, entry.get_dtype(), entry.get_shape()) for name, entry in entries]


class _Cursor:
    def __init__(self, data: Contents) -> None:
        self.data = data
        self.at = 0

    def read(self, layout: str) -> tuple[Any, ...]:
        try:
            end = self.at + struct.calcsize(f"<{layout}")
            if end > len(self.data):
                raise struct.error
            values = struct.unpack(f"<{layout}", self.data[self.at : end])
        except struct.error:
            raise ValueError("it is truncated or damaged") from None
        self.at = end
        return values


def read_tvm_params(data: Contents) -> dict[str, Array]:
    """What `tvm.runtime.save_param_dict` writes: the names, and then the tensors."""
    cursor = _Cursor(data)
    (count,) = cursor.read("16xQ")
    names: list[str] = [cursor.read(f"{cursor.read('Q')[0]}s")[0].decode() for _ in range(count)]
    if cursor.read("Q") != (count,):
        raise ValueError("it has more or fewer tensors than names")
    arrays: dict[str, Array] = {}
    for name in names:
        magic, rank, code, bits, lanes = cursor.read("Q16xIBBH")
        if magic != _TVM_TENSOR_MAGIC:
            raise ValueError(f"it is damaged at {name!r}")
        *shape, size = cursor.read(f"{rank + 1}q")
        dtype = f"{_DLPACK_KINDS.get(code, f'code{code}_')}{bits}"
        if dtype in ("bool8", "uint1"):  # Older releases wrote the second.
            dtype = "bool"
        dtype += "" if lanes == 1 else f"x{lanes}"
        arrays[name] = _array(name, data, cursor.at, size, dtype, shape)
        cursor.at += size
    return arrays


def _md5(data: Contents) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    for start in range(0, len(data), _HASHED_TOGETHER):
        digest.update(data[start : start + _HASHED_TOGETHER])
    return digest.hexdigest()


def read_tvm_shard(shard: Any, data: Contents) -> dict[str, Array]:
    """One file of `tvmjs.dump_tensor_cache`, which `shard`, from its JSON index, describes."""
    if shard["format"] != "raw-shard":
        raise ValueError(f"it has the unknown format {shard['format']!r}")
    if shard["nbytes"] != len(data):
        raise ValueError(f"it has {len(data)} bytes, but the index says {shard['nbytes']!r}")
    if "md5sum" in shard and shard["md5sum"] != _md5(data):
        raise ValueError("its MD5 sum is not the one in the index; write or download both again")
    arrays: dict[str, Array] = {}
    for record in shard["records"]:
        name, dtype, encoding = record["name"], record["dtype"], record["format"]
        if encoding not in ("raw", "f32-to-bf16"):
            raise ValueError(f"{name!r} has the unknown format {encoding!r}")
        # Tensors of other types carry this mark too, but are stored as they are.
        halved = encoding == "f32-to-bf16" and dtype == "float32"
        place = record["byteOffset"], record["nbytes"]
        array = _array(name, data, *place, "uint16" if halved else dtype, record["shape"])
        if halved:
            array = array.astype(np.uint32)
            array <<= 16
            array = array.view(np.float32)
        arrays[name] = array
    return arrays
