"""`tilewright compile`"""

from pathlib import Path
from typing import Annotated

import typer

from tilewright.cli import options
from tilewright.cli.models import is_library, open_model, require_model
from tilewright.cli.progress import working
from tilewright.cli.report import Report
from tilewright.errors import Error


def command(
    model: options.Model,
    output: Annotated[Path, typer.Option("--output", "-o", help="The .so or .tar to write.")],
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    input_shape: options.InputShapes = None,
    as_json: options.Json = False,
) -> None:
    """Compile a model to a library, weights included."""
    require_model(model)
    if not is_library(output):
        raise Error(f"cannot export to {output}: the name must end in .so or .tar")
    with Report(as_json) as report:
        lib = open_model(model, target, opt_level, options.parse_shapes(input_shape), report)
        with working(f"writing {output}"):
            lib.export_library(output)
        report.wrote(output)
