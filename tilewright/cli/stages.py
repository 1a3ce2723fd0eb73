"""A model's IR at one of the stages that `tilewright compile --emit` names."""

from itertools import takewhile
from pathlib import Path

from tilewright.cli.options import CompileOptions
from tilewright.compiler import driver
from tilewright.compiler.ir_files import name_weights
from tilewright.compiler.pipeline import AfterPass, run_passes
from tilewright.compiler.tuning_log import to_apply
from tilewright.dtypes import Array
from tilewright.passes.custom import choose_passes
from tilewright.target import parse_target, require_one_level

_TOO_FAR = {"relax": ("relax-legalize", "tir-", "vm-"), "tir": ("vm-",), "vm": ()}
"""Each stage ends before the first pass whose name starts with one of these."""


@driver.collector_paused()
def ir_text(
    model: Path,
    stage: str,
    compiling: CompileOptions,
    pipeline: str | None,
    after_pass: AfterPass | None,
    output: Path | None,
) -> tuple[str, dict[str, Array]]:
    """The IR as text. With `output`, also the weights that must be saved beside that file."""
    machine = require_one_level(parse_target(compiling.target or "llvm"), f"--emit {stage}")
    passes = choose_passes(pipeline, machine, compiling.level)
    passes = list(takewhile(lambda step: not step.name.startswith(_TOO_FAR[stage]), passes))
    with driver.applying(to_apply(compiling.tuning_log, machine)):
        module = run_passes(
            driver.read_if_ir(model),
            passes,
            compiling.shapes,
            after_pass=after_pass,
            states=compiling.states,
        )
    weights = name_weights(module, output) if output else {}
    return f"{module!s}\n", weights
