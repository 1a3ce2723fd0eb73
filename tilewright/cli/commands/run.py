"""`tilewright run`"""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.arrays import write_outputs
from tilewright.cli.feeds import InputOptions
from tilewright.cli.models import load_on, open_model
from tilewright.cli.remote import ServerOptions
from tilewright.cli.report import Report
from tilewright.progress import working
from tilewright.runtime.module import Module


def command(
    model: options.ModelOrLibrary,
    compiling: options.CompileOptions,
    inputs: InputOptions,
    server: ServerOptions,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="A .npz file for the outputs.")
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Run a model once, and summarize its outputs."""
    options.check_output(output, "-o writes a .npz file", ".npz")
    with Report(as_json) as report, server.connected(report) as session:
        lib = load_on(session, open_model(model, compiling, report, session), model)
        feeds = inputs.feeds(lib.inputs, compiling.shapes, report)
        with working("running"):
            results = (
                lib.run(feeds, lib.new_state())
                if isinstance(lib, Module) and lib.states
                else lib.run(feeds)
            )
            outputs = {info.name: array for info, array in zip(lib.outputs, results)}
        report.add(outputs=report.arrays("output", outputs))
        if output:
            write_outputs(output, outputs)
            report.wrote(output)
