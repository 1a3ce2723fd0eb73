"""Opens the file that a command is given: loads a library, and compiles anything else."""

from __future__ import annotations

import time
from pathlib import Path
from typing import TYPE_CHECKING

import tilewright as tw
from tilewright.cli.options import CompileOptions, Shapes, TargetOptions
from tilewright.cli.remote import target_on
from tilewright.cli.report import Report
from tilewright.progress import working
from tilewright.runtime.files.paths import is_library
from tilewright.runtime.load import read_module

if TYPE_CHECKING:
    from tilewright.compiler.pipeline import AfterPass
    from tilewright.passes.custom import Pipeline
    from tilewright.runtime.rpc.proxies import RemoteModule


def is_ir(path: Path) -> bool:
    return path.suffix.lower() == ".mlir"


def is_onnx(path: Path) -> bool:
    return not is_library(path) and not is_ir(path)


def shapes_to_fix(path: Path, compiling: TargetOptions) -> Shapes:
    """Only an ONNX model's shapes can be fixed. For IR, `--input-shape` just sizes the inputs."""
    return compiling.shapes if is_onnx(path) else {}


def require_model(path: Path) -> None:
    if is_library(path):
        raise tw.Error(f"{path} is compiled already; pass an ONNX model")


def open_model(
    path: Path,
    compiling: CompileOptions,
    report: Report,
    session: tw.rpc.Session | None = None,
    *,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
) -> tw.Module:
    """Loads or compiles `path`. With `session`, the module is for the server's machine."""
    start = time.perf_counter()
    if is_library(path):
        if compiling.asks_to_compile:
            raise tw.Error(f"{path} is compiled already; leave out --target and --opt-level")
        if compiling.tuning_log:
            raise tw.Error(f"{path} is compiled already; give --tuning-log when compiling it")
        if compiling.state:
            raise tw.Error(f"{path} is compiled already; give --state when compiling it")
        with working(f"loading {path}"):
            lib = (read_module if session else tw.load_module)(path)
    else:
        with working(f"compiling {path}"):
            lib = tw.compile(
                path,
                target_on(session, compiling.target),
                shapes_to_fix(path, compiling),
                compiling.level,
                compiling.tuning_log,
                states=compiling.states,
                pipeline=pipeline,
                after_pass=after_pass,
            )
    seconds = time.perf_counter() - start
    report.say(f"{'loaded' if is_library(path) else 'compiled'} {path} in {seconds:.2f} s")
    report.add(model=str(path), target=lib.artifact.target, open_seconds=seconds)
    return lib


def load_on(session: tw.rpc.Session | None, lib: tw.Module, path: Path) -> tw.Module | RemoteModule:
    """Loads `open_model`'s result on the server, if any. A library's file is uploaded unchanged."""
    if session is None:
        return lib
    with working(f"uploading {path}"):
        return session.load_module(session.upload(path) if is_library(path) else lib)
