"""Refuse code that this CPU cannot run, before it can raise an illegal instruction."""

import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.native import read_header
from tilewright.runtime.program.artifact import Artifact, Levels, Machine

_CPUINFO = Path("/proc/cpuinfo")
_ARCHITECTURES = {"amd64": "x86_64", "arm64": "aarch64"}

_TABLE = re.findall(r'(\w+)\("(.+)", "(.+)"', read_header("cpu_features.h"))
_LINUX_NAMES = {name: linux_name for _, name, linux_name in _TABLE}
FEATURES = {
    architecture: tuple(name for macro, name, _ in _TABLE if macro == architecture.upper())
    for architecture in ("x86_64", "aarch64")
}
"""The only features that generated code may use, so that a library can list all that it needs."""


def architecture(triple: str) -> str:
    """The first part of a target triple, as `uname -m` spells it on Linux."""
    name = triple.partition("-")[0].lower()
    return _ARCHITECTURES.get(name, name)


def host_architecture() -> str:
    return architecture(os.uname().machine)


def has_feature(name: str) -> bool:
    """Whether this CPU has a feature, given by LLVM's name."""
    return _LINUX_NAMES.get(name, name) in _flags()


def can_run(machine: Machine) -> bool:
    is_native = architecture(machine.triple) == host_architecture()
    return is_native and all(map(has_feature, machine.features))


def best_level(levels: Levels, weights: Sequence[Array]) -> Artifact:
    """With the code of the best level that this CPU can run, or of the oldest if there is none."""
    artifacts = [level.artifact for level in levels.each]
    best = next((x for x in artifacts if can_run(x.machine)), artifacts[-1])
    return replace(best, weights=weights, levels=levels)


def check_machine(machine: Machine) -> None:
    """Raise an `Error` unless this machine can run code that was compiled for `machine`."""
    wanted, host = architecture(machine.triple), host_architecture()
    if wanted != host:
        raise Error(
            f"the code was compiled for {wanted} (target '{machine.target}'), but this machine is "
            f"{host}; export it and run it there, or compile with target 'llvm'"
        )
    missing = [name for name in machine.features if not has_feature(name)]
    if missing:
        raise Error(
            f"the code was compiled for target '{machine.target}' and needs CPU features that this "
            f"machine lacks: {', '.join(missing)}; compile it on this machine, or with an older "
            "-mcpu"
        )


@cache
def _flags() -> frozenset[str]:
    """The features in /proc/cpuinfo. Linux lists one only if it also saves its registers."""
    try:
        with _CPUINFO.open(encoding="utf-8", errors="replace") as lines:
            for line in lines:
                key, _, value = line.partition(":")
                if key.strip() in ("flags", "Features"):
                    return frozenset(value.split())
    except OSError as error:
        raise Error(
            f"cannot read the CPU's features from {_CPUINFO} ({error.strerror}); Tilewright runs "
            "on Linux, with /proc mounted"
        ) from None
    return frozenset()
