"""The inputs that a command runs a model on."""

from collections.abc import Mapping, Sequence

from tilewright.cli.arrays import read_inputs
from tilewright.cli.options import Shapes
from tilewright.cli.report import Report
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.random_inputs import random_inputs
from tilewright.runtime.program import TensorInfo


def choose_feeds(
    inputs: Sequence[TensorInfo],
    files: Sequence[str] | None,
    shapes: Shapes,
    dims: Mapping[str, int],
    seed: int,
    report: Report,
) -> dict[str, Array]:
    """Those in `files`, or else random ones, which the report describes."""
    if files and dims:
        raise Error("--dim sizes random inputs; leave it out when --input is given")
    if files:
        return read_inputs(files, inputs)
    feeds = random_inputs(inputs, shapes, dims, seed)
    report.add(random_inputs=report.arrays("random input", feeds), seed=seed)
    return feeds
