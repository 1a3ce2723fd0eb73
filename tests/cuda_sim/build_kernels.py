"""Builds, with g++, the source that NVRTC turned into the cubin or PTX on standard input.

The stand-in driver runs a copy that lies beside it, with the device's compute capability as the
argument and only the standard library at hand. It reads these lines from standard output:

    error CURESULT [REASON]
    library IMAGE_BYTES PATH
    kernel NAME MAX_THREADS SHARED_BYTES
    shared OFFSET SIZE                      (a variable of the kernel above)

Under CUDA_SIM_COUNT a second library follows, with the build of the same kernels that is counted.
"""

import hashlib
import json
import math
import os
import re
import runpy
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
TRANSLATOR = HERE / "translate.py"
translate = runpy.run_path(str(TRANSLATOR))  # An isolated Python imports nothing from this folder.
INVALID_IMAGE, NO_BINARY_FOR_GPU, INVALID_PTX = 200, 209, 218

FLAGS = [
    # Under C++17, <math.h> takes longer to parse than a small model's kernels take to build.
    "-std=gnu++14",
    "-w",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-math-errno",
    "-fno-strict-aliasing",
    "-fsanitize=alignment",
    "-fno-sanitize-recover=all",
]
FAST = ["-O2"]
INSTRUMENTED = [
    "-fno-threadsafe-statics",
    "-fsanitize=thread,bounds",
    "--param=tsan-instrument-func-entry-exit=0",
]
SANITIZED = ["-O1", *INSTRUMENTED]
# -Og copies no code, so each access in the source has one address, by which it is known.
COUNTED = ["-Og", "-DSIM_COUNTING", *INSTRUMENTED]


@dataclass(frozen=True)
class Kernel:
    name: str
    max_threads: int
    shared_bytes: int


def kernels_in(ptx: str) -> list[Kernel]:
    kernels = []
    for name, body in re.findall(r"\.entry (\w+)\((.*?)^\}$", ptx, re.DOTALL | re.MULTILINE):
        bounds = re.search(r"\.maxntid ([\d, ]+)", body)
        threads = math.prod(map(int, bounds[1].split(","))) if bounds else 1024
        variables = re.findall(r"\.shared \.align \d+ \.[a-z](\d+) \w+(?:\[(\d+)\])?;", body)
        shared = sum(int(bits) // 8 * int(count or 1) for bits, count in variables)
        kernels.append(Kernel(name, min(threads, 1024), shared))
    return kernels


def runs_on(target: str, is_cubin: bool, device: int) -> bool:
    """Whether code for a target such as `90` or `90a` loads on a compute capability."""
    built_for = int(target.rstrip("af"))
    if target.endswith("a"):
        return built_for == device
    bound_to_family = is_cubin or target.endswith("f")
    return built_for <= device and (built_for // 10 == device // 10 or not bound_to_family)


def processor_features() -> str:
    """Part of a build's key, since machines can share a home folder."""
    found = re.search(r"^(flags|Features).*", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    return found[0] if found else ""


def build(source: str, kernels: list[Kernel], flags: list[str]) -> Path:
    """The folder of the library and its symbol table."""
    exports = "".join(f"SIM_EXPORT({kernel.name})\n" for kernel in kernels)
    unit = f"{translate['dynamic_shared'](source)}\n{exports}"
    headers = [path.read_text() for path in sorted((HERE / "include").iterdir())]
    key = hashlib.sha256(
        repr([unit, flags, headers, TRANSLATOR.read_text(), processor_features()]).encode()
    ).hexdigest()
    folder = HERE.parent / "kernels" / key[:32]
    if folder.exists():
        return folder
    folder.parent.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as name:
        work = Path(name) / "build"
        work.mkdir()
        (work / "kernels.cu").write_text(unit)
        include = ["-I", HERE / "include", "-include", "device.h"]
        # Inline PTX may be put together by macros, so those are expanded first.
        preprocess = ["g++", *flags, *include, "-E", "-x", "c++", "kernels.cu"]
        expanded = subprocess.check_output(preprocess, cwd=work, text=True)
        (work / "kernels.ii").write_text(translate["inline_ptx"](expanded))
        # The driver stands in for the sanitizers' libraries, so the link must not name them.
        for command in (
            ["g++", *flags, "-c", "kernels.ii"],
            ["g++", "-shared", "kernels.o", HERE / "libcuda.so.1", "-o", "kernels.so"],
        ):
            subprocess.run(command, cwd=work, stdout=sys.stderr, check=True)
        for temporary in ("kernels.ii", "kernels.o"):
            (work / temporary).unlink()
        symbols = subprocess.check_output(["objdump", "--syms", "kernels.so"], cwd=work)
        (work / "symbols").write_bytes(symbols)
        try:
            work.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process built it first.
                raise
    return folder


def describe(folder: Path, kernels: list[Kernel]) -> list[str]:
    symbols = (folder / "symbols").read_text()
    # __shared__ makes a static variable with no initializer, and kernels have no others.
    variables = re.findall(r"^(\w+) .* O \.bss\s+(\w+)\s.*?(_Z[ZL]\w+)", symbols, re.MULTILINE)
    # Constants lie below the first variable.
    writable = re.findall(r"^(\w+) .* O \.(?:data|bss)\s", symbols, re.MULTILINE)
    constants_end = min(int(address, 16) for address in writable)
    prefixes = {kernel.name: f"_ZZ{len(kernel.name)}{kernel.name}E" for kernel in kernels}
    of_any_kernel = tuple(prefixes.values())
    lines = [f"library {constants_end} {folder / 'kernels.so'}"]
    for kernel in kernels:
        lines.append(f"kernel {kernel.name} {kernel.max_threads} {kernel.shared_bytes}")
        lines += [
            f"shared {int(address, 16)} {int(size, 16)}"
            for address, size, symbol in variables
            # What a device function declares may be any kernel's.
            if symbol.startswith(prefixes[kernel.name]) or not symbol.startswith(of_any_kernel)
        ]
    return lines


def is_on(setting: str) -> bool:
    return os.environ.get(setting, "") not in ("", "0")


def load(image: bytes, device: int) -> list[str]:
    is_cubin = image.startswith(b"\x7fELF")
    path = HERE.parent / "sources" / hashlib.sha256(image.rstrip(b"\0")).hexdigest()
    if not path.exists():
        if not is_cubin and b".target" not in image:
            return [f"error {INVALID_IMAGE}"]
        remedy = "compile the model under the simulator too, with the compile cache off"
        return [f"error {INVALID_IMAGE} the source of this cubin or PTX is unknown: {remedy}"]
    record = json.loads(path.read_text())
    target = re.findall(r"^\.target sm_(\w+)", record["ptx"], re.MULTILINE)[0]
    if not runs_on(target, is_cubin, device):
        return [f"error {NO_BINARY_FOR_GPU if is_cubin else INVALID_PTX}"]
    macros = [option for option in record["options"] if option.startswith("-D")]
    if "__CUDA_ARCH__" in record["source"]:
        macros.append(f"-D__CUDA_ARCH__={target.rstrip('af')}0")
    kernels = kernels_in(record["ptx"])
    builds = [SANITIZED if is_on("CUDA_SIM_SANITIZE") else FAST]
    builds += [COUNTED] * is_on("CUDA_SIM_COUNT")
    folders = [build(record["source"], kernels, [*FLAGS, *flags, *macros]) for flags in builds]
    return [line for folder in folders for line in describe(folder, kernels)]


if __name__ == "__main__":
    print("\n".join(load(sys.stdin.buffer.read(), int(sys.argv[1]))))
