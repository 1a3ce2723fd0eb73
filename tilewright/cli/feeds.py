"""The inputs that a command runs a model on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated

import typer

from tilewright.cli.arrays import read_inputs
from tilewright.cli.options import INPUTS, Dims, Shapes, parse_dims
from tilewright.cli.report import Report
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.program.program import TensorInfo
from tilewright.tools.random_inputs import random_inputs


@dataclass
class InputOptions:
    files: Annotated[
        list[str] | None,
        typer.Option(
            "--input",
            "-i",
            metavar="FILE",
            help="FILE.npz, [NAME=]FILE.npy, [NAME=]FILE.pb or a folder of input_N.pb. Repeatable.",
            show_default="seeded random",
            rich_help_panel=INPUTS,
        ),
    ] = None
    dim: Dims = None
    seed: Annotated[
        int, typer.Option(min=0, help="The seed of random inputs.", rich_help_panel=INPUTS)
    ] = 0
    dims: dict[str, int] = field(init=False)

    def __post_init__(self) -> None:
        self.dims = parse_dims(self.dim)
        if self.files and self.dims:
            raise Error("--dim sizes random inputs; leave it out when --input is given")

    def feeds(
        self, inputs: Sequence[TensorInfo], shapes: Shapes, report: Report
    ) -> dict[str, Array]:
        """The inputs from the files, or else random inputs, which are added to the report."""
        if self.files:
            return read_inputs(self.files, inputs)
        feeds = random_inputs(inputs, shapes, self.dims, self.seed)
        report.add(random_inputs=report.arrays("random input", feeds), seed=self.seed)
        return feeds
