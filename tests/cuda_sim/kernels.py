"""Compile and launch CUDA C written in a test, with NVRTC and pycuda alone."""

import functools

import numpy as np

from tests.cuda_sim.folders import toolkit_folder


@functools.cache
def compile_cuda(source, arch="sm_80", kind="CUBIN"):
    from cuda.bindings import nvrtc

    include = toolkit_folder() / "include"
    options = [f"-arch={arch}".encode(), f"-I{include}".encode(), f"-I{include}/cccl".encode()]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"test.cu", 0, [], [])

    def output(what):
        buffer = bytearray(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, buffer)
        return bytes(buffer)

    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    assert status == 0, output("ProgramLog").decode()
    return output(kind)


def load(cuda, source, arch="sm_80"):
    return cuda.module_from_buffer(compile_cuda(source, arch))


def run(cuda, module, name, *arguments, grid=(1, 1, 1), block=(32, 1, 1)):
    """Arrays are copied to the device and back. An int is a `long long`."""
    passed = [cuda.InOut(x) if isinstance(x, np.ndarray) else np.int64(x) for x in arguments]
    module.get_function(name)(*passed, grid=grid, block=block)
