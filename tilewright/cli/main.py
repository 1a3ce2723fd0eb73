"""The `tilewright` command. Only a subcommand that compiles imports the compiler."""

import re
import shlex
import sys
import time
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from rich.console import Console

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.arrays import read_inputs, write_outputs
from tilewright.cli.random_inputs import random_inputs
from tilewright.dtypes import Array
from tilewright.runtime.capi import compiler_flags
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.listing import format_type
from tilewright.runtime.timing import BenchmarkResult

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_LIBRARY_NAME = re.compile(r"\.(tar|so(\.\d+)*)$", re.IGNORECASE)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {metadata.version('tilewright')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile ONNX models to native code, and run them."""


@app.command("compile")
def compile_model(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .so or .tar to write.")],
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    input_shape: options.InputShapes = None,
) -> None:
    """Compile a model to a library, weights included."""
    if _is_library(model):
        raise tw.Error(f"{model} is compiled already; pass an ONNX model")
    if not _is_library(output):
        raise tw.Error(f"cannot export to {output}: the name must end in .so or .tar")
    _open(model, target, opt_level, options.parse_shapes(input_shape)).export_library(output)
    print(f"wrote {output} ({output.stat().st_size / 1e6:.1f} MB)")


@app.command()
def run(
    model: options.ModelOrLibrary,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the outputs.")
    ] = None,
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    input_shape: options.InputShapes = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
) -> None:
    """Run a model once, and summarize its outputs."""
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    lib = _open(model, target, opt_level, shapes)
    results = lib.run(_feeds(lib, inputs, shapes, dims, seed))
    outputs = {info.name: array for info, array in zip(lib.outputs, results)}
    _describe("output", outputs)
    if output:
        write_outputs(output, outputs)
        print(f"wrote {output}")


@app.command()
def bench(
    model: options.ModelOrLibrary,
    inputs: options.Inputs = None,
    seconds: Annotated[float, typer.Option(min=0, help="How long to measure.")] = 2.0,
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    input_shape: options.InputShapes = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
) -> None:
    """Measure a model's latency."""
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    lib = _open(model, target, opt_level, shapes)
    feeds = _feeds(lib, inputs, shapes, dims, seed)
    setting = f"threads {tw.num_threads()}"
    if lib.device.kind == "cuda":
        gpu = open_gpu(lib.checked_device(None).index)
        setting = f"on {gpu} ({gpu.name}), with the copies to and from it"
        if gpu.simulated:
            lib.run(feeds)
            print(
                f"ran once on {gpu}, which is simulated: its times mean nothing, so none is shown"
            )
            return
    timing = _time(lib, feeds, seconds)
    print(
        f"latency {timing.median * 1e3:.3f} ms (median of {len(timing.results)} runs, "
        f"min {timing.min * 1e3:.3f}, max {timing.max * 1e3:.3f}), {setting}"
    )


@app.command("c-flags")
def c_flags() -> None:
    """Print the C compiler's arguments for building the C API into a program."""
    # A shell's $(...) does not remove quotes, so only a path that would be split gets them.
    print(*(shlex.quote(flag) if " " in flag else flag for flag in compiler_flags()))


def _is_library(path: Path) -> bool:
    return _LIBRARY_NAME.search(path.name) is not None


def _open(
    path: Path, target: str | None, opt_level: int | None, shapes: options.Shapes
) -> tw.Module:
    start = time.perf_counter()
    if _is_library(path):
        if target is not None or opt_level is not None:
            raise tw.Error(f"{path} is compiled already; leave out --target and --opt-level")
        lib, verb = tw.load_module(path), "loaded"
    else:
        with Console(stderr=True).status("compiling"):
            level = 3 if opt_level is None else opt_level
            lib = tw.compile(path, target or "llvm", shapes or None, level)
        verb = "compiled"
    print(f"{verb} {path} in {time.perf_counter() - start:.2f} s")
    return lib


def _feeds(
    lib: tw.Module,
    files: list[str] | None,
    shapes: options.Shapes,
    dims: Mapping[str, int],
    seed: int,
) -> dict[str, Array]:
    if files and dims:
        raise tw.Error("--dim sizes random inputs; leave it out when --input is given")
    if files:
        return read_inputs(files, lib.inputs)
    feeds = random_inputs(lib.inputs, shapes, dims, seed)
    _describe("random input", feeds)
    return feeds


def _describe(role: str, arrays: Mapping[str, Array]) -> None:
    for name, array in arrays.items():
        line = f"{role} {name}: {format_type(array.dtype.name, array.shape)}"
        if array.size:
            values = array.astype(np.float64)
            with np.errstate(all="ignore"):  # Infinities of both signs have no mean.
                line += f", min {values.min():.6g}, mean {values.mean():.6g}"
            line += f", max {values.max():.6g}"
        print(line)


def _time(lib: tw.Module, feeds: Mapping[str, Array], seconds: float) -> BenchmarkResult:
    """Single runs until the time is up, and at least three, after one that grows the arena."""
    lib.run(feeds)
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < 3:
        lib.run(feeds)
        times.append(time.perf_counter() - start)
    return BenchmarkResult(tuple(times))


def main() -> None:
    try:
        app()
    except tw.Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
