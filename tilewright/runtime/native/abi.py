"""The constants, structures and function types of `abi.h` for ctypes, read from that header.

A call through these function types releases the GIL.
"""

import re
from ctypes import CFUNCTYPE, Structure, c_int32, c_int64, c_void_p
from typing import Any

from tilewright.runtime.native import read_header

_HEADER = read_header("abi.h")
_TYPES: dict[str, Any] = {"void": None, "int32_t": c_int32, "int64_t": c_int64}
_CONSTANTS = {name: int(value) for name, value in re.findall(r"TWI_(\w+) = (-?\d+)", _HEADER)}
_STRUCTS = dict(re.findall(r"struct twi_(\w+) \{(.*?);\s*\}", _HEADER, re.DOTALL))
_FUNCTIONS = {
    name: (result, parameters)
    for result, name, parameters in re.findall(r"typedef (\w+ \*?)twi_(\w+)\(([^)]*)\)", _HEADER)
}


def _type(declaration: str) -> Any:
    """The ctypes type for C text such as `int64_t values[8]`. Every pointer is a `c_void_p`."""
    kind = c_void_p if "*" in declaration else _TYPES[declaration.replace("struct ", "").split()[0]]
    length = re.search(r"\[(\d+)\]", declaration)
    return kind * int(length[1]) if length else kind


def _fields(struct: str) -> list[tuple[str, Any]]:
    declarations = _STRUCTS[struct].split(";")
    return [(re.findall(r"[a-z_]\w*", text)[-1], _type(text)) for text in declarations]


def _function(name: str) -> Any:
    result, parameters = _FUNCTIONS[name]
    return CFUNCTYPE(_type(result), *(_type(x) for x in parameters.split(",") if x != "void"))


OK, FAILED, NO_SCRATCH, STOPPED = (_CONSTANTS[x] for x in ("OK", "FAILED", "NO_SCRATCH", "STOPPED"))
STOPPABLE = _CONSTANTS["STOPPABLE"]
GPU_FAILED = _CONSTANTS["GPU_FAILED"]
MAX_THREADS = _CONSTANTS["MAX_THREADS"]


class Tensor(Structure):
    _fields_ = _fields("tensor")


class Storage(Structure):
    _fields_ = _fields("storage")


_TYPES["twi_storage"] = Storage  # A context holds one by value.


class Team(Structure):
    _fields_ = _fields("team")


class Arg(Structure):
    _fields_ = _fields("arg")


class Call(Structure):
    _fields_ = _fields("call")


class Context(Structure):
    _fields_ = _fields("context")


_TYPES["twi_context"] = Context


class Held(Structure):
    _fields_ = _fields("held")


class State(Structure):
    _fields_ = _fields("state")


class GpuKernel(Structure):
    _fields_ = _fields("gpu_kernel")


class GpuProgram(Structure):
    _fields_ = _fields("gpu_program")


class GpuCall(Structure):
    _fields_ = _fields("gpu_call")


class GpuContext(Structure):
    _fields_ = _fields("gpu_context")


Entry = _function("entry")
Kernel = _function("kernel")
Turns = _function("turns")
Share = _function("share")
ShouldStop = _function("should_stop")
Reserve = _function("reserve")
Release = _function("release")
Launch = _function("launch")
GetPool = _function("get_pool")
MakeRoom = _function("make_room")
GpuMemory = _function("gpu_memory")
GpuOpen = _function("gpu_open")
GpuClose = _function("gpu_close")
GpuPoll = _function("gpu_poll")
