"""`tilewright tune`"""

from __future__ import annotations

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.feeds import InputOptions
from tilewright.cli.models import require_model, shapes_to_fix
from tilewright.cli.remote import ServerOptions, target_on
from tilewright.cli.report import Report
from tilewright.progress import measuring

if TYPE_CHECKING:
    from tilewright.tools.tuning import TuningResult


def command(
    model: options.Model,
    compiling: options.TargetOptions,
    inputs: InputOptions,
    server: ServerOptions,
    log: Annotated[
        Path,
        typer.Option(
            "--log", metavar="FILE", help="The log to append to and resume.", show_default=False
        ),
    ],
    budget: Annotated[float, typer.Option(metavar="SECONDS", help="How long to take.")] = 300,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="How long one candidate may take.")
    ] = 60,
    as_json: options.Json = False,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Use this Ray cluster's nodes.")
    ] = None,
) -> None:
    """Search for faster schedules by measuring them, and write them to a log."""
    require_model(model)
    with Report(as_json) as report, server.connected(report) as session:
        target = target_on(session, compiling.target)
        with measuring("tuning") as show:
            result = tw.tune(
                model,
                log,
                budget,
                target,
                shapes_to_fix(model, compiling),
                compiling.level,
                inputs=lambda declared: inputs.feeds(declared, compiling.shapes, report),
                remote=session,
                ray=ray,
                timeout=timeout,
                progress=lambda done, text: show(done, 1, text),
            )
        report.add(model=str(model), target=target, trials=result.trials, **asdict(result))
        _describe(result, report)
        report.wrote(log)


def _describe(result: TuningResult, report: Report) -> None:
    rows = [("kernel", "calls", "share", "trials", "time / default")]
    for x in result.kernels:
        share = "" if result.simulated else f"{x.share:.1%}"
        rows.append(
            (x.name, str(x.calls), share, str(x.trials), f"{x.ratio:.3f}" if x.ratio else "")
        )
    if result.kernels:
        report.table("<>>>>", rows)
    report.say(str(result))
