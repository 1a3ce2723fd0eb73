"""`tilewright inspect`"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import TYPE_CHECKING

from tilewright.cli import options
from tilewright.cli.models import is_ir, open_model
from tilewright.cli.report import Report, size_text
from tilewright.errors import Error
from tilewright.progress import working
from tilewright.runtime.files.paths import is_library
from tilewright.runtime.load import read_module
from tilewright.runtime.program.listing import format_type
from tilewright.runtime.program.program import TensorInfo
from tilewright.tools.inspection.library import (
    LevelFacts,
    LibraryFacts,
    inspect_library,
    main_function,
)
from tilewright.tools.inspection.tensors import Described
from tilewright.tools.random_inputs import open_sizes

if TYPE_CHECKING:
    from tilewright.tools.inspection.model import ModelFacts


def command(
    model: options.ModelOrLibrary,
    compiling: options.CompileOptions,
    dim: options.Dims = None,
    as_json: options.Json = False,
) -> None:
    """Describe a model or a library. With --target or --opt-level, describe the compiled model."""
    shapes, dims = compiling.shapes, options.parse_dims(dim)
    with Report(as_json) as report:
        report.add(model=str(model))
        if compiling.asks_to_compile or compiling.tuning_log or compiling.state or is_ir(model):
            artifact = open_model(model, compiling, report).artifact
        elif is_library(model):
            artifact = read_module(model).artifact  # It may be for another machine.
        elif dims:
            raise Error("--dim sizes a compiled model's arena; add --target llvm to compile it")
        else:
            from tilewright.tools.inspection.model import inspect_model

            with working(f"reading {model}"):
                facts = inspect_model(model, shapes)
            _show_model(facts, report)
            return
        sizes = open_sizes(
            [
                TensorInfo(x.name, x.dtype, x.shape)
                for x in main_function(artifact.program).arguments
            ],
            shapes,
            dims,
        )
        _show_library(inspect_library(artifact, sizes), report)


def _type(tensor: Described) -> str:
    return tensor.dtype if tensor.shape is None else format_type(tensor.dtype, tensor.shape)


def _counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} ({count}×)" for name, count in counts.items()) or "none"


def _show_tensors(facts: ModelFacts | LibraryFacts, report: Report) -> None:
    report.add(**asdict(facts))
    for role, tensors in (("input", facts.inputs), ("output", facts.outputs)):
        for tensor in tensors:
            report.say(f"{role} {tensor.name}: {_type(tensor)}")
    report.say(f"open dimensions: {', '.join(facts.open_dimensions) or 'none'}")
    weights = facts.weights
    parts = (f"{size_text(size)} of {dtype}" for dtype, size in weights.bytes_by_dtype.items())
    counts = f"{weights.elements:,} elements in {weights.tensors} tensors"
    report.say(f"weights: {', '.join([counts, *parts])}")
    report.table("<><<", [("", size_text(x.bytes), _type(x), x.name) for x in weights.largest])


def _show_model(facts: ModelFacts, report: Report) -> None:
    opsets = ", ".join(f"{domain} {version}" for domain, version in facts.opsets.items())
    report.say(f"opsets: {opsets}")
    report.say(f"producer: {facts.producer or 'not named'}")
    _show_tensors(facts, report)
    for tensor in facts.initializer_inputs:
        report.say(f"initializer {tensor.name}: {_type(tensor)}, fed if --input-shape names it")
    if facts.optional_inputs:
        report.say(f"optional inputs: {', '.join(facts.optional_inputs)}")
    if facts.other_ranks:
        listed = "; ".join(", ".join(map(str, ranks)) for ranks in facts.other_ranks)
        report.say(f"the inputs may also have the ranks: {listed}")
    report.say(f"operators: {_counts(facts.operators)}")
    report.say(f"unsupported operators: {_counts(facts.unsupported)}")
    if facts.problem and not facts.unsupported:
        report.say(f"cannot be compiled: {facts.problem}")


def _show_levels(levels: Sequence[LevelFacts], report: Report) -> None:
    shown = "runs here" if any(x.runs_here for x in levels) else "is last, since none runs here"
    report.say(f"levels, the best first (the arena and kernels below are of the one that {shown}):")
    rows = [
        (
            "",
            x.target,
            f"{size_text(x.code_bytes)} of code",
            f"{size_text(x.weight_bytes)} of packed weights",
            "runs here" * x.runs_here,
        )
        for x in levels
    ]
    report.table("<<>><", rows)


def _show_library(facts: LibraryFacts, report: Report) -> None:
    report.say(f"target: {facts.target} ({facts.triple})")
    needs = facts.levels[-1].features if facts.levels else facts.features
    report.say(f"needs: {facts.gpu or ', '.join(needs)}")
    if facts.levels:
        _show_levels(facts.levels, report)
    report.say(f"functions: {', '.join(facts.functions)}")
    _show_tensors(facts, report)
    for state in facts.states:
        grows = "" if state.axis is None else f", grows along axis {state.axis}"
        where = "in place" if state.in_place else "in two buffers that swap"
        kind = format_type(state.dtype, state.shape)
        report.say(f"state {state.name} from {state.output}: {kind}{grows}, {where}")
    if not facts.has_weights:
        report.say("the weights' values are not in this library")
    arena = facts.arena
    sizes = ", ".join(f"{name}={size}" for name, size in arena.dims.items())
    at = f", at {sizes}" if sizes else ""
    report.say(
        f"arena: {'' if arena.exact else 'at least '}{size_text(arena.bytes)}, and "
        f"{size_text(arena.scratch_bytes_per_thread)} for each thread{at}"
    )
    report.say(f"kernels: {len(facts.kernels)}, in {size_text(facts.code_bytes)} of code")
    rows = [
        ("", f"{x.calls}×", "parallel" if x.parallel else "serial", x.name) for x in facts.kernels
    ]
    report.table("<><<", rows)
