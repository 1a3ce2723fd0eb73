"""The CPUs and features that a target can name, and which of them this machine has."""

from functools import cache
from pathlib import Path
from typing import Any

from tilewright.runtime.host.features import FEATURES, has_feature, host_architecture
from tilewright.runtime.host.footprint import release_llvm_pages
from tilewright.runtime.host.threads import num_threads

_V1 = ("sse2",)
_V2 = (*_V1, "sse3", "ssse3", "sse4.1", "sse4.2", "popcnt")
_V3 = (*_V2, "avx", "avx2", "fma", "f16c", "bmi", "bmi2", "lzcnt", "movbe")
_V4 = (*_V3, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
_ICELAKE = (*_V4, "avx512vnni", "avx512vbmi", "avx512vbmi2", "gfni")
_SAPPHIRE_RAPIDS = (*_ICELAKE, "avx512bf16", "avx512fp16", "avxvnni")
_ARMV8_2 = ("neon", "lse", "dotprod", "fullfp16")

# The features of each CPU. Beyond these, its name only tunes LLVM's choice of instructions.
CPUS: dict[str, dict[str, tuple[str, ...]]] = {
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
        **dict.fromkeys(("sapphirerapids", "emeraldrapids"), _SAPPHIRE_RAPIDS),
    },
    "aarch64": {
        **dict.fromkeys(("generic", "cortex-a53", "cortex-a57", "cortex-a72"), ("neon",)),
        **dict.fromkeys(("cortex-a55", "cortex-a76", "cortex-a78", "neoverse-n1"), _ARMV8_2),
        **dict.fromkeys(("neoverse-v1", "neoverse-n2", "neoverse-v2"), (*_ARMV8_2, "i8mm", "bf16")),
    },
}
# One core's second-level cache in KiB. Every server with AVX-512 has at least 1 MiB. The other
# feature levels, and the CPUs that are not listed, get the 512 KiB of AMD's Zen 1 to 3.
_USUAL_L2_KB = 512
_L2_KB = {
    **dict.fromkeys(("nehalem", "westmere", "sandybridge", "ivybridge"), 256),
    **dict.fromkeys(("core-avx2", "haswell", "broadwell", "skylake"), 256),
    **dict.fromkeys(("x86-64-v4", "skylake-avx512", "cascadelake", "znver4", "znver5"), 1024),
    **dict.fromkeys(("neoverse-n1", "neoverse-v1", "neoverse-n2", "neoverse-v2"), 1024),
    **dict.fromkeys(("icelake-server", "tigerlake", "alderlake"), 1280),
    **dict.fromkeys(("sapphirerapids", "emeraldrapids"), 2048),
}
# The other features that LLVM turns on with each one: avx2 brings avx, for example.
IMPLIED = {
    **{name: _V2[: position + 1] for position, name in enumerate(_V2[:-1])},
    **dict.fromkeys(("avx", "avx2", "fma", "f16c"), (*_V2, "avx")),
    "avxvnni": (*_V2, "avx", "avx2"),
    **{name: _V4 for name in FEATURES["x86_64"] if name.startswith("avx512")},
}


def usual_l2_bytes(cpu: str) -> int:
    return _L2_KB.get(cpu, _USUAL_L2_KB) << 10


def host_l2_bytes() -> int | None:
    try:
        size = Path("/sys/devices/system/cpu/cpu0/cache/index2/size").read_text().strip()
        return int(size[:-1]) << {"K": 10, "M": 20}[size[-1]]
    except (OSError, ValueError, LookupError):
        return None


@cache
def host_cpu(architecture: str) -> tuple[str, tuple[str, ...]]:
    from llvmlite import binding  # Slow to import, and a named CPU does not need it.

    llvm: Any = binding
    # A feature counts if Linux lists it and LLVM does not deny it. LLVM reports few features on
    # AArch64, but on x86-64 it asks the CPU, and so sees what an emulator such as Valgrind hides.
    seen = llvm.get_host_cpu_features()
    cpu = llvm.get_host_cpu_name()
    release_llvm_pages()  # Importing it touched 20 MB of code that will not run again.
    return cpu, tuple(
        name for name in FEATURES[architecture] if has_feature(name) and seen.get(name, True)
    )


def host_target() -> str:
    """The target `llvm` of this machine, with every option spelled out for use on another."""
    architecture = host_architecture()
    try:
        name, _ = host_cpu(architecture)
    except ImportError:  # A deployment that runs only .so files needs no llvmlite.
        name = "generic"
    name = name if name in CPUS[architecture] else "generic"
    usual = CPUS[architecture][name]
    present = [feature for feature in FEATURES[architecture] if has_feature(feature)]
    edits = [f"+{feature}" for feature in present if feature not in usual]
    # A hypervisor may hide some of a CPU's features, even those that others imply.
    implied = {*usual, *(other for feature in present for other in IMPLIED.get(feature, ()))}
    edits += [f"-{feature}" for feature in sorted(implied.difference(present))]
    options = {
        "mtriple": f"{architecture}-linux-gnu",
        "mcpu": name,
        "mattr": ",".join(edits),
        "num-cores": num_threads(),
        "l2-cache-kb": (host_l2_bytes() or 0) >> 10,
    }
    return " ".join(["llvm", *(f"-{key}={value}" for key, value in options.items() if value)])
