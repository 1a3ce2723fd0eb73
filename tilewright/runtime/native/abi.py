"""The structures and function types of docs/native-interface.md, for ctypes.

A call through these function types releases the GIL.
"""

from ctypes import CFUNCTYPE, Structure, c_int32, c_int64, c_void_p

OK, FAILED, NO_SCRATCH, STOPPED = 0, 1, 2, 3
"""The statuses of an entry."""

STOPPABLE = -1
"""In `Context.error`, it has loops call `Context.should_stop`."""

MAX_THREADS = 1024


class Tensor(Structure):
    _fields_ = (("data", c_void_p), ("shape", c_void_p), ("capacity", c_int64))


class Storage(Structure):
    _fields_ = (("data", c_void_p), ("capacity", c_int64))


class Arg(Structure):
    _fields_ = (("slot", c_int64), ("offset", c_int64))


class Call(Structure):
    _fields_ = (
        ("kernel", c_void_p),
        ("args", c_void_p),
        ("count", c_int64),
        ("parallel", c_int64),
    )


class Context(Structure):
    _fields_ = (
        ("weights", c_void_p),
        ("storages", c_void_p),
        ("reserve", c_void_p),
        ("launch", c_void_p),
        ("pool", c_void_p),
        ("threads", c_int64),
        ("scratch", Storage),
        ("times", c_void_p),
        ("error", c_int64),
        ("error_values", c_int64 * 8),
        ("should_stop", c_void_p),
    )


Entry = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_void_p)
Reserve = CFUNCTYPE(c_void_p, c_void_p, c_int64, c_int64)
Release = CFUNCTYPE(None, c_void_p)
Launch = CFUNCTYPE(c_int32, c_void_p, c_void_p, c_int64, c_void_p, c_int64)
ShouldStop = CFUNCTYPE(c_int32)
GetPool = CFUNCTYPE(c_void_p)
