"""`tilewright check`"""

from __future__ import annotations

from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tilewright.cli import options
from tilewright.cli.feeds import InputOptions
from tilewright.cli.models import is_onnx, open_model
from tilewright.cli.report import Report
from tilewright.compiler.tuning_log import to_apply
from tilewright.errors import Error
from tilewright.progress import working
from tilewright.target import parse_target

if TYPE_CHECKING:
    from tilewright.frontend.model.loading import Source
    from tilewright.tools.checking.bisection import Jump, Trial
    from tilewright.tools.checking.precision import Cost

_MISMATCH = 3


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)],
    compiling: options.CompileOptions,
    inputs: InputOptions,
    library: Annotated[
        Path | None, typer.Option(help="Check this .so, .tar or .mlir, which came from the model.")
    ] = None,
    tolerance: Annotated[
        float | None,
        typer.Option(min=0, help="The relative error to allow.", show_default="1e-4 for float32"),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Compare with ONNX Runtime, and name the node at which the error jumps."""
    from tilewright.frontend.model.loading import load
    from tilewright.tools.checking.bisection import Trial
    from tilewright.tools.checking.differences import default_tolerance, differences
    from tilewright.tools.checking.precision import precision_costs
    from tilewright.tools.checking.reference import onnx_runtime, reference_outputs

    if not is_onnx(model):
        raise Error(f"ONNX Runtime cannot run {model}; pass the model, and --library {model}")
    version = onnx_runtime().__version__
    with Report(as_json) as report:
        lib = open_model(library or model, compiling, report)
        if lib.states:
            raise Error("check compares one run, and takes no states; compile without --state")
        feeds = inputs.feeds(lib.inputs, compiling.shapes, report)
        source = load(model, portable=True)
        target = parse_target(lib.artifact.machine.target)
        if tolerance is None:
            tolerance = default_tolerance(source.model.graph, target.bfloat16)
        with working("running both"):
            got = {info.name: array for info, array in zip(lib.outputs, lib.run(feeds))}
            found = differences(got, want := reference_outputs(source, feeds), tolerance)
        agrees = all(x.agrees for x in found)
        report.add(agrees=agrees, tolerance=tolerance, onnxruntime=version, divergence=None)
        report.add(other_jumps=[], precision_costs=[])
        report.add(outputs=list(map(asdict, found)))
        for x in found:
            report.say(f"output {x.name} {'agrees' if x.agrees else 'DIFFERS'}: {x.detail}")
        verb = "agrees with" if agrees else "differs from"
        report.say(f"{verb} ONNX Runtime {version}, at a tolerance of {tolerance:g}")
        trial = Trial(target, compiling.shapes, compiling.level, {}, feeds, tolerance)
        if target.bfloat16:
            with working("running it in float32"):
                _report_costs(precision_costs(source, trial, found, want), report)
        if not agrees:
            _locate(source, replace(trial, records=to_apply(compiling.tuning_log, target)), report)
    if not agrees:
        raise typer.Exit(_MISMATCH)


def _report_costs(costs: list[Cost], report: Report) -> None:
    report.add(precision_costs=list(map(asdict, costs)))
    for x in costs:
        if x.error is not None and x.float32_error is not None:
            change = f"from {x.float32_error:.2g} to {x.error:.2g}"
            report.say(f"-precision=bfloat16 takes the relative error of {x.name} {change}")


def _locate(source: Source, trial: Trial, report: Report) -> None:
    from tilewright.tools.checking.bisection import find_jumps

    try:
        with working("looking for where the error jumps") as show:
            jumps = find_jumps(source, trial, show)
    except Error as error:
        report.say(f"cannot tell which node diverges, since a part of the model failed: {error}")
        return
    if not jumps:
        report.say(
            "the model agrees when it is compiled afresh; was the library made from another?"
        )
        return
    found, *others = jumps
    report.add(divergence=asdict(found), other_jumps=list(map(asdict, others)))
    _describe("diverges", found, report)
    for x in found.differences:
        report.say(f"  {x.name}: {x.detail}")
    level = found.opt_level
    report.say(
        f"  this begins at opt_level {level}" if level else "  this is so at opt_level 0 too"
    )
    for jump in sorted(others, key=lambda x: x.position):
        _describe("the error also grows", jump, report)


def _describe(verb: str, jump: Jump, report: Report) -> None:
    cause = "the node only magnifies the error of its inputs; " if jump.only_magnifies else ""
    report.say(f"{verb} at {jump.node}, number {jump.position + 1} of {jump.nodes}")
    report.say(f"  the relative error goes from {jump.error_before:.2g} to {jump.error_after:.2g}")
    report.say(f"  {cause}on equal inputs it is {jump.own_error:.2g}")
