import ctypes
import subprocess

import pytest

from tests.conftest import require_tool
from tests.cuda_sim.folders import toolkit_folder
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


def test_the_layout_for_a_gpu_is_that_of_version_2():
    layouts = {
        abi.GpuKernel: "symbol name threads shared_bytes",
        abi.GpuContext: "host memory stream waits eager captures message flag state",
    }
    for struct, names in layouts.items():
        assert [name for name, _ in struct._fields_] == names.split()
    assert (ctypes.sizeof(abi.GpuContext), abi.GpuContext.memory.offset) == (216, 152)


@pytest.mark.cuda
def test_our_declarations_of_the_driver_agree_with_nvidias():
    """Symbols, constants and the sizes of parameters. Handles are `void *` in ours."""
    constants = {
        "OUT_OF_MEMORY": "CUDA_ERROR_OUT_OF_MEMORY",
        "UNSUPPORTED_PTX_VERSION": "CUDA_ERROR_UNSUPPORTED_PTX_VERSION",
        "STREAM_NON_BLOCKING": "CU_STREAM_NON_BLOCKING",
        "HOST_ALLOC_DEVICE_MAP": "CU_MEMHOSTALLOC_DEVICEMAP",
        "CAPTURE_MODE_RELAXED": "CU_STREAM_CAPTURE_MODE_RELAXED",
        "MAX_DYNAMIC_SHARED_SIZE_BYTES": "CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES",
        "COMPUTE_CAPABILITY_MAJOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR",
        "COMPUTE_CAPABILITY_MINOR": "CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR",
    }
    source = """
        #include <cuda.h>
        #include <string_view>
        #include <utility>
        #define _Alignas alignas
        #include "driver.h"
        template <class R, class... P> std::index_sequence<sizeof(P)...> sizes(R (*)(P...));
        #define TEXT(name) #name
        #define SAME(name, suffix, parameters) \\
          static_assert(std::string_view(TEXT(name)) == #name #suffix); \\
          static_assert(std::is_same_v<decltype(sizes(name)), \\
                                       decltype(sizes((int(*) parameters)0))>);
        TWI_DRIVER_FUNCTIONS(SAME)
        #define AT(a, b) \\
          static_assert(offsetof(twi_kernel_node, a) == offsetof(CUDA_KERNEL_NODE_PARAMS, b));
        AT(grid, gridDimX) AT(block, blockDimX) AT(shared_bytes, sharedMemBytes)
        AT(arguments, kernelParams) AT(context, ctx)
    """
    source += "".join(f"static_assert(+TWI_CU_{a} == +{b});\n" for a, b in constants.items())
    include = [f"-I{native.SOURCES}", f"-I{toolkit_folder() / 'include'}"]
    command = [require_tool("g++"), "-std=c++17", *include, "-fsyntax-only", "-xc++", "-"]
    subprocess.run(command, input=source, text=True, check=True)
