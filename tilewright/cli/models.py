"""Opens the file that a command is given: loads a library, and compiles anything else."""

import re
import time
from pathlib import Path
from typing import Any

import tilewright as tw
from tilewright.cli.options import Shapes
from tilewright.cli.progress import working
from tilewright.cli.report import Report

_LIBRARY_NAME = re.compile(r"\.(tar|so(\.\d+)*)$", re.IGNORECASE)


def is_library(path: Path) -> bool:
    return _LIBRARY_NAME.search(path.name) is not None


def require_model(path: Path) -> None:
    if is_library(path):
        raise tw.Error(f"{path} is compiled already; pass an ONNX model")


def open_model(
    path: Path,
    target: str | None,
    opt_level: int | None,
    shapes: Shapes,
    report: Report,
    **more: Any,
) -> tw.Module:
    """`more` goes to `tw.compile`."""
    start = time.perf_counter()
    if is_library(path):
        if target is not None or opt_level is not None:
            raise tw.Error(f"{path} is compiled already; leave out --target and --opt-level")
        with working(f"loading {path}"):
            lib, verb = tw.load_module(path), "loaded"
    else:
        with working(f"compiling {path}"):
            level = 3 if opt_level is None else opt_level
            lib, verb = (
                tw.compile(path, target or "llvm", shapes or None, level, **more),
                "compiled",
            )
    seconds = time.perf_counter() - start
    report.say(f"{verb} {path} in {seconds:.2f} s")
    report.add(model=str(path), target=lib.artifact.machine.target, open_seconds=seconds)
    return lib
