"""The environment variables that give a process the simulated GPU, or take it away."""

import os
from pathlib import Path

SEARCH_PATHS = ("LD_LIBRARY_PATH", "PYTHONPATH")


def is_driver_folder(path: str) -> bool:
    return all(Path(path, name).exists() for name in ("libcuda.so.1", "build_kernels.py"))


def without_simulator() -> dict[str, str]:
    """This process's environment, for a child that must not find the stand-in driver."""
    environment = dict(os.environ)
    for variable in SEARCH_PATHS:
        entries = environment.pop(variable, "").split(os.pathsep)
        if kept := [entry for entry in entries if entry and not is_driver_folder(entry)]:
            environment[variable] = os.pathsep.join(kept)
    return environment


def search_paths(driver: Path) -> dict[str, str]:
    """The variables to set, so that a child finds the driver and records NVRTC's sources."""
    rest = without_simulator()
    return {
        variable: os.pathsep.join(filter(None, [str(driver), rest.get(variable)]))
        for variable in SEARCH_PATHS
    }
