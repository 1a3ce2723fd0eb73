"""`tilewright compile`"""

import sys
from contextlib import nullcontext
from copy import copy
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.models import is_onnx, open_model, require_model
from tilewright.cli.pass_log import PassLog
from tilewright.cli.report import Report
from tilewright.dtypes import Array
from tilewright.progress import working
from tilewright.runtime.files.paths import is_library

_PANEL = "Looking inside the compiler"


class Stage(StrEnum):
    RELAX = "relax"
    TIR = "tir"
    VM = "vm"
    LLVM = "llvm"
    ASM = "asm"
    CUDA = "cuda"


def command(
    model: options.Model,
    compiling: options.CompileOptions,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", help="The .so or .tar to write, or the file for --emit."),
    ] = None,
    as_json: options.Json = False,
    emit: Annotated[
        Stage | None,
        typer.Option(help="Output a stage as text, not a library.", rich_help_panel=_PANEL),
    ] = None,
    pipeline: Annotated[
        str | None,
        typer.Option(metavar="PASS,PASS", help="Run these passes.", rich_help_panel=_PANEL),
    ] = None,
    dump_ir: Annotated[
        Path | None,
        typer.Option(metavar="FOLDER", help="Save the IR after each pass.", rich_help_panel=_PANEL),
    ] = None,
    time_passes: Annotated[
        bool, typer.Option("--time-passes", help="Time each pass.", rich_help_panel=_PANEL)
    ] = False,
) -> None:
    """Compile a model to a library, weights included."""
    emits_ir = emit in (Stage.RELAX, Stage.TIR, Stage.VM)
    if emit is None or emits_ir or pipeline is not None or dump_ir or time_passes:
        require_model(model)
    if compiling.shapes and not is_onnx(model):
        raise tw.Error(f"{model} has its shapes already; give --input-shape with the ONNX model")
    _check_output(output, emit)
    log, watched = PassLog(dump_ir), bool(dump_ir or time_passes)
    printing = output is None and not as_json
    # If the emitted text goes to standard output, the report is silent so as not to mix with it.
    report = Report(as_json or printing)
    with nullcontext() if printing else report, log.listening() if watched else nullcontext():
        lib, text, weights = None, "", dict[str, Array]()
        if emit and emits_ir:
            from tilewright.cli.stages import ir_text

            with working(f"compiling {model}"):
                text, weights = ir_text(model, emit, compiling, pipeline, log.after_pass, output)
        else:
            # A cached compile runs no passes to watch. Giving any pipeline bypasses the cache.
            passes = copy if watched and pipeline is None else pipeline
            lib = open_model(model, compiling, report, pipeline=passes, after_pass=log.after_pass)
            text = _code_text(lib, emit) if emit else ""
        if time_passes:
            log.show(Report(False, sys.stderr) if printing else report)

        if output is None:
            report.add(text=text)
            print(text if printing else "", end="")
        elif lib is None or emit:
            from tilewright.compiler.ir_files import write_text

            for path in write_text(output, text, weights):
                report.wrote(path)
        else:
            with working(f"writing {output}"):
                lib.export_library(output)
            report.wrote(output)


def _check_output(output: Path | None, emit: Stage | None) -> None:
    if emit:
        options.check_output(output, "--emit writes text", ".mlir")
    elif output is None:
        raise tw.Error("name the library with -o model.so, or print a stage with --emit")
    elif is_library(output):
        options.check_folder(output)
    else:
        raise tw.Error(f"cannot export to {output}: the name must end in .so or .tar")


def _code_text(lib: tw.Module, stage: Stage) -> str:
    """For a GPU, the assembly is PTX."""
    machine = lib.artifact.machine
    if stage == (Stage.CUDA if machine.gpu else Stage.LLVM):
        return lib.get_source()
    if stage != Stage.ASM:
        remedy = "--emit cuda" if machine.gpu else "--emit llvm, or --target 'cuda -arch=sm_90'"
        raise tw.Error(f"the target '{machine.target}' has no {stage} code; use {remedy}")
    if machine.gpu:
        return lib.artifact.support.rstrip(b"\0").decode()
    from tilewright.backends.llvm.assembly import assembly

    with working("generating assembly"):
        return assembly(lib.artifact)
