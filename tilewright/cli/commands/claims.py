"""`tilewright claims`"""

from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.report import Report
from tilewright.errors import Error


def command(
    model: Annotated[Path, typer.Argument(help="An ONNX model.", show_default=False)],
    compiling: options.CompileOptions,
    custom_ops: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A library of ONNX Runtime operators. Repeatable."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Show which nodes Tilewright takes inside ONNX Runtime, and why it leaves the others."""
    from tilewright.ort.provider.trial import try_model

    if compiling.state:
        raise Error("inside ONNX Runtime a model has no states; leave out --state")
    settings = {
        "target": compiling.target,
        "opt_level": compiling.opt_level,
        "input_shapes": compiling.shapes,
        "tuning_log": compiling.tuning_log,
    }
    given = {name: str(value) for name, value in settings.items() if value is not None}
    plan = try_model(model, given, custom_ops or ())
    parts = [Counter(claim.operators) for claim in plan.claims]
    taken, left = sum(x.total() for x in parts), sum(len(x.nodes) for x in plan.left)
    with Report(as_json) as report:
        report.say(f"Tilewright takes {taken} of {taken + left} nodes")
        for number, part in enumerate(parts, 1):
            report.say(f"part {number}: " + ", ".join(f"{n} {x}" for x, n in part.most_common()))
        for nodes in plan.left:
            report.say(f"left {nodes}")
        report.add(parts=parts, left=[{"nodes": x.nodes, "reason": x.reason} for x in plan.left])
