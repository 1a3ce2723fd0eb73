import ctypes
import subprocess

from tests.conftest import require_tool
from tilewright.runtime import native
from tilewright.runtime.native import abi

# Each structure's size and its fields' offsets in format version 1. Exported files rely on them.
RELEASED = {
    "tensor": (24, {"data": 0, "shape": 8, "capacity": 16}),
    "storage": (16, {"data": 0, "capacity": 8}),
    "arg": (16, {"slot": 0, "offset": 8}),
    "call": (32, {"kernel": 0, "args": 8, "count": 16, "parallel": 24}),
    "context": (
        152,
        {"weights": 0, "storages": 8, "reserve": 16, "launch": 24, "pool": 32, "threads": 40}
        | {"scratch": 48, "times": 64, "error": 72, "error_values": 80, "should_stop": 144},
    ),
}


def test_python_reads_the_released_layout():
    for name, layout in RELEASED.items():
        struct = getattr(abi, name.title())
        offsets = {field: getattr(struct, field).offset for field, _ in struct._fields_}
        assert (ctypes.sizeof(struct), offsets) == layout
    assert (abi.OK, abi.FAILED, abi.NO_SCRATCH, abi.STOPPED, abi.STOPPABLE) == (0, 1, 2, 3, -1)


def test_a_c_compiler_reads_the_released_layout():
    claims = []
    for name, (size, offsets) in RELEASED.items():
        claims.append(f"sizeof(struct twi_{name}) == {size}")
        claims += [f"offsetof(struct twi_{name}, {field}) == {n}" for field, n in offsets.items()]
    lines = ["#include <stddef.h>", '#include "abi.h"']
    lines += [f'_Static_assert({claim}, "{claim}");' for claim in claims]
    command = [require_tool("cc"), f"-I{native.SOURCES}", "-fsyntax-only", "-xc", "-"]
    subprocess.run(command, input="\n".join(lines), text=True, check=True)
