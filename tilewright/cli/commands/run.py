"""`tilewright run`"""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options, remote
from tilewright.cli.arrays import write_outputs
from tilewright.cli.feeds import choose_feeds
from tilewright.cli.models import load_on, open_model
from tilewright.cli.progress import working
from tilewright.cli.report import Report


def command(
    model: options.ModelOrLibrary,
    inputs: options.Inputs = None,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the outputs.")
    ] = None,
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    tuning_log: options.TuningLog = None,
    input_shape: options.InputShapes = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    address: remote.Address = None,
    token: remote.Token = None,
    certificate: remote.Certificate = None,
    insecure: remote.Insecure = False,
) -> None:
    """Run a model once, and summarize its outputs."""
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    with (
        Report(as_json) as report,
        remote.connected(address, token, certificate, insecure, report) as session,
    ):
        opened = open_model(
            model, target, opt_level, shapes, report, session, tuning_log=tuning_log
        )
        lib = load_on(session, opened, model)
        feeds = choose_feeds(lib.inputs, inputs, shapes, dims, seed, report)
        with working("running"):
            outputs = {info.name: array for info, array in zip(lib.outputs, lib.run(feeds))}
        report.add(outputs=report.arrays("output", outputs))
        if output:
            write_outputs(output, outputs)
            report.wrote(output)
