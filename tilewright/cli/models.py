"""Opens the file that a command is given: loads a library, and compiles anything else."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import tilewright as tw
from tilewright.cli.options import Shapes
from tilewright.cli.progress import working
from tilewright.cli.remote import target_on
from tilewright.cli.report import Report
from tilewright.runtime.files.load import read_module
from tilewright.runtime.files.paths import is_library

if TYPE_CHECKING:
    from tilewright.runtime.rpc.proxies import RemoteModule


def require_model(path: Path) -> None:
    if is_library(path):
        raise tw.Error(f"{path} is compiled already; pass an ONNX model")


def open_model(
    path: Path,
    target: str | None,
    opt_level: int | None,
    shapes: Shapes,
    report: Report,
    session: tw.rpc.Session | None = None,
    **more: Any,
) -> tw.Module:
    """With `session`, it is for that server's machine. `more` goes to `tw.compile`."""
    start = time.perf_counter()
    if is_library(path):
        if target is not None or opt_level is not None:
            raise tw.Error(f"{path} is compiled already; leave out --target and --opt-level")
        if more.get("tuning_log"):
            raise tw.Error(f"{path} is compiled already; give --tuning-log when compiling it")
        with working(f"loading {path}"):
            lib, verb = (read_module if session else tw.load_module)(path), "loaded"
    else:
        with working(f"compiling {path}"):
            level = 3 if opt_level is None else opt_level
            lib, verb = (
                tw.compile(
                    path, target_on(session, target or "llvm"), shapes or None, level, **more
                ),
                "compiled",
            )
    seconds = time.perf_counter() - start
    report.say(f"{verb} {path} in {seconds:.2f} s")
    report.add(model=str(path), target=lib.artifact.machine.target, open_seconds=seconds)
    return lib


def load_on(session: tw.rpc.Session | None, lib: tw.Module, path: Path) -> tw.Module | RemoteModule:
    """What `open_model` made of `path`, where it is to run. A library goes there as it is."""
    if session is None:
        return lib
    with working(f"uploading {path}"):
        return session.load_module(session.upload(path) if is_library(path) else lib)
