"""What to compile for, parsed from a string such as `llvm -mcpu=x86-64-v3`."""

import platform
import re
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from tilewright import dtypes
from tilewright.errors import Error
from tilewright.runtime.threads import num_threads

_V1 = ("sse2",)
_V2 = (*_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ICELAKE = (*_V4, "avx512vnni", "avx512vbmi", "avx512vbmi2", "gfni")
_ARMV8_2 = ("neon", "lse", "dotprod", "fullfp16")

# Code is generated for an architecture's baseline plus features from this table and no others,
# so a library can list exactly what it needs. The CPU's name only tunes instruction choice.
_FEATURES = {
    "x86_64": (*_ICELAKE, "avx512bf16", "avx512fp16", "avxvnni"),
    "aarch64": (*_ARMV8_2, "i8mm", "bf16"),
}
_CPUS: dict[str, dict[str, tuple[str, ...]]] = {
    "x86_64": {
        **dict.fromkeys(("x86-64", "generic"), _V1),
        **dict.fromkeys(("x86-64-v2", "nehalem", "westmere"), _V2),
        **dict.fromkeys(("sandybridge", "ivybridge"), (*_V2, "avx")),
        **dict.fromkeys(("x86-64-v3", "core-avx2", "haswell", "broadwell", "skylake"), _V3),
        **dict.fromkeys(("znver1", "znver2", "znver3"), _V3),
        "alderlake": (*_V3, "avxvnni", "gfni"),
        **dict.fromkeys(("x86-64-v4", "skylake-avx512"), _V4),
        "cascadelake": (*_V4, "avx512vnni"),
        **dict.fromkeys(("icelake-client", "icelake-server", "tigerlake"), _ICELAKE),
        **dict.fromkeys(("znver4", "znver5"), (*_ICELAKE, "avx512bf16")),
        **dict.fromkeys(("sapphirerapids", "emeraldrapids"), _FEATURES["x86_64"]),
    },
    "aarch64": {
        **dict.fromkeys(("generic", "cortex-a53", "cortex-a57", "cortex-a72"), ("neon",)),
        **dict.fromkeys(("cortex-a55", "cortex-a76", "cortex-a78", "neoverse-n1"), _ARMV8_2),
        **dict.fromkeys(("neoverse-v1", "neoverse-n2", "neoverse-v2"), _FEATURES["aarch64"]),
    },
}
# A feature brings in those that LLVM takes it to imply.
_IMPLIED = {
    **{name: _V2[: position + 1] for position, name in enumerate(_V2[:-1])},
    **dict.fromkeys(("avx", "avx2", "fma", "f16c"), (*_V2, "avx")),
    "avxvnni": (*_V2, "avx", "avx2"),
    **{name: _V4 for name in _FEATURES["x86_64"] if name.startswith("avx512")},
}
_CPU_OPTIONS = ("mcpu", "mattr", "mtriple", "jit", "num-cores", "vector-width")
_OPTIONS = {"llvm": _CPU_OPTIONS, "cpu": _CPU_OPTIONS, "cuda": ("arch", "host", "num-cores")}
# The multiprocessors of a typical GPU of an architecture, for telling when a grid is too small.
_MULTIPROCESSORS = {"sm_75": 40, "sm_80": 108, "sm_90": 132}

# Every CUDA architecture allows these, without a kernel having to opt in to more.
MAX_THREADS, MAX_BLOCKS, MAX_SHARED_BYTES, MAX_LOCAL_BYTES = 1024, 2**31 - 1, 48 << 10, 512 << 10


@dataclass(frozen=True)
class Target:
    text: str
    triple: str
    cpu: str
    features: tuple[str, ...]
    jit: str
    vector_bytes: int
    registers: int
    l2_bytes: int
    cores: int
    """On a GPU, its multiprocessors."""
    gpu: str = ""
    """A CUDA architecture such as `sm_90`. Then `triple` is the host's, and the rest is unused."""

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0]

    def lanes(self, dtype: str) -> int:
        """Elements in a vector register. Narrow types keep float32's count, to mix with it."""
        return self.vector_bytes // max(4, dtypes.itemsize(dtype))


def _host_architecture() -> str:
    return {"amd64": "x86_64", "arm64": "aarch64"}.get(m := platform.machine().lower(), m)


def _host_l2_bytes() -> int | None:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    except (OSError, ValueError, LookupError):
        return None


@cache
def _host_cpu(architecture: str) -> tuple[str, tuple[str, ...]]:
    from llvmlite import binding  # Slow to import, and a named CPU does not need it.

    llvm: Any = binding
    present = llvm.get_host_cpu_features()
    return llvm.get_host_cpu_name(), tuple(
        feature for feature in _FEATURES[architecture] if present.get(feature)
    )


def _parse_options(text: str) -> dict[str, str]:
    kind, *words = text.split() or [""]
    if kind not in _OPTIONS:
        raise Error(f"unknown target {text!r}; use 'llvm' or 'cuda', as in 'llvm -mcpu=x86-64-v3'")
    options: dict[str, str] = {}
    for word in words:
        name, _, value = word.lstrip("-").partition("=")
        if not word.startswith("-") or name not in _OPTIONS[kind] or not value:
            known = ", ".join(f"-{option}=" for option in _OPTIONS[kind])
            raise Error(f"cannot read {word!r} in target {text!r}; the options are {known}")
        options[name] = value
    return options


def _choice(text: str, option: str, value: str, allowed: tuple[str, ...]) -> str:
    if value not in allowed:
        raise Error(f"{option} {value!r} in target {text!r} is not one of {', '.join(allowed)}")
    return value


def _edit_features(text: str, architecture: str, features: set[str], edits: str) -> None:
    for edit in filter(None, edits.split(",")):
        name = _choice(text, "feature", edit.lstrip("+-"), _FEATURES[architecture])
        if not edit.startswith("-"):
            features.update((name, *_IMPLIED.get(name, ())))
        elif name in _CPUS[architecture]["generic"]:
            raise Error(f"target {text!r} turns off {name}, which all generated code needs")
        else:
            features -= {name, *(other for other, needs in _IMPLIED.items() if name in needs)}


def _architecture(text: str, options: dict[str, str], option: str) -> str:
    triple = options.get(option, f"{_host_architecture()}-linux-gnu")
    architecture = _choice(text, "architecture", triple.partition("-")[0], tuple(_CPUS))
    if "linux" not in triple.split("-"):
        raise Error(f"target {text!r} is not Linux; use -{option}={architecture}-linux-gnu")
    return architecture


def _cores(text: str, options: dict[str, str], default: int) -> int:
    cores = options.get("num-cores", str(default))
    if not cores.isdecimal() or int(cores) < 1:
        raise Error(f"-num-cores in target {text!r} must be a positive integer")
    return int(cores)


def _cuda_target(text: str, options: dict[str, str]) -> Target:
    if (gpu := options.get("arch")) is None:
        from tilewright.runtime.cuda import driver  # Only a target with no -arch needs a driver.

        try:
            gpu = driver.architecture()
        except Error as error:
            raise Error(
                f"{error}. To compile with no GPU, name one, as in 'cuda -arch=sm_90'"
            ) from error
    if not re.fullmatch(r"sm_\d{2,3}", gpu) or int(gpu[3:]) < 75:
        raise Error(f"-arch in target {text!r} must be sm_75 or later, such as sm_80 or sm_90")
    triple = f"{_architecture(text, options, 'host')}-unknown-linux-gnu"
    cores = _cores(text, options, _MULTIPROCESSORS.get(gpu, 80))
    return Target(text, triple, "", (), "orcjit", 16, 0, 0, cores, gpu)


def parse_target(text: str) -> Target:
    options = _parse_options(text)
    if text.split()[0] == "cuda":
        return _cuda_target(text, options)
    architecture = _architecture(text, options, "mtriple")
    cpu = options.get("mcpu", "generic" if "mtriple" in options else "native")
    native = cpu == "native" and architecture == _host_architecture()
    if native:
        cpu, base = _host_cpu(architecture)
    else:
        base = _CPUS[architecture][_choice(text, "CPU", cpu, tuple(_CPUS[architecture]))]
    features = set(base)
    _edit_features(text, architecture, features, options.get("mattr", ""))
    bits = "512" if "avx512f" in features else "256" if "avx" in features else "128"
    bits = _choice(text, "vector width", options.get("vector-width", bits), ("128", "256", "512"))
    return Target(
        text=text,
        triple=f"{architecture}-unknown-linux-gnu",
        cpu=cpu,
        features=tuple(name for name in _FEATURES[architecture] if name in features),
        jit=_choice(text, "JIT", options.get("jit", "orcjit"), ("orcjit", "mcjit")),
        vector_bytes=int(bits) // 8,
        registers=32 if architecture == "aarch64" or bits == "512" else 16,
        l2_bytes=(native and _host_l2_bytes()) or 512 << 10,
        cores=_cores(text, options, num_threads() if native else 4),
    )
