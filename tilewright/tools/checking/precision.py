"""What a target's `-precision` costs in accuracy."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tilewright.compiler.driver import collector_paused
from tilewright.compiler.pipeline import compile_model
from tilewright.frontend.model.loading import Source
from tilewright.runtime.module import Module
from tilewright.target import parse_target
from tilewright.tools.checking.bisection import Trial
from tilewright.tools.checking.differences import Difference, differences


@dataclass(frozen=True)
class Cost:
    name: str
    """The output's."""
    error: float | None
    float32_error: float | None
    """The error without the option. Either is None if the types or shapes differ."""


def precision_costs(
    source: Source, trial: Trial, found: Sequence[Difference], want: Mapping[str, object]
) -> list[Cost]:
    """Sets the errors that were `found` beside those of the same model in float32."""
    target = parse_target(f"{trial.target.text} -precision=float32")
    with collector_paused():
        lib = Module.from_artifact(
            compile_model(source, target, trial.input_shapes, trial.opt_level)
        )
    got = {info.name: array for info, array in zip(lib.outputs, lib.run(trial.feeds))}
    pairs = zip(found, differences(got, want, trial.tolerance), strict=True)
    return [Cost(x.name, x.error, plain.error) for x, plain in pairs]
