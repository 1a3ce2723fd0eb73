"""Compiling CUDA C with NVRTC, which needs neither a GPU nor a driver."""

import importlib
import importlib.util
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.extras import missing_extra


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: bytes
    log: str
    """The assembler's report of each function's registers, spills and shared memory."""


def _include_options() -> list[str]:
    """Where NVIDIA's wheels put the headers for half precision."""
    spec = importlib.util.find_spec("nvidia")
    roots = (
        Path(folder) / "cu13" / "include"
        for folder in (spec and spec.submodule_search_locations) or ()
    )
    return [
        f"--include-path={path}"
        for root in roots
        for path in (root, root / "cccl")
        if path.is_dir()
    ]


def compile_cuda(source: str, architecture: str) -> Compiled:
    try:
        nvrtc: Any = importlib.import_module("cuda.bindings.nvrtc")
        _, known = nvrtc.nvrtcGetSupportedArchs()
    except (ImportError, RuntimeError, OSError) as error:
        raise missing_extra("nvrtc", "compiling for CUDA needs NVRTC", error) from error
    if int(architecture[3:]) not in known:
        listed = ", ".join(f"sm_{number}" for number in known)
        raise Error(f"NVRTC cannot compile for {architecture}; use one of {listed}")

    def fetch(what: str) -> bytes:
        data = bytes(getattr(nvrtc, f"nvrtcGet{what}Size")(program)[1])
        getattr(nvrtc, f"nvrtcGet{what}")(program, data)
        return data

    options = [
        f"--gpu-architecture={architecture}",
        "--std=c++17",
        "--ptxas-options=-v",
        "--diag-suppress=177",  # A variable that is never used.
        *_include_options(),
    ]
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"model.cu", 0, [], [])
    try:
        (status,) = nvrtc.nvrtcCompileProgram(
            program, len(options), [option.encode() for option in options]
        )
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
            if "cannot open source file" in log:
                reason = log.strip().splitlines()[0]
                raise missing_extra("nvrtc", "compiling for CUDA needs its headers", reason)
            raise Error(f"NVRTC could not compile the kernels\n{log[:4000]}")
        return Compiled(fetch("CUBIN"), fetch("PTX").rstrip(b"\0"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
