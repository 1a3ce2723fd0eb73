"""`tw.compile` and `tw.build`. The compiler is imported only if the model is not in the cache."""

from __future__ import annotations

import gc
import os
from collections.abc import Generator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from numbers import Integral, Real
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from tilewright import progress
from tilewright.compiler.cache import cached, keep_out
from tilewright.compiler.quick_imports import quick_imports
from tilewright.compiler.torch_export import ExportedProgram, onnx_if_pytorch
from tilewright.compiler.tuning_log import Config, to_apply, warn
from tilewright.errors import Error
from tilewright.runtime.arguments import flag
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.host.footprint import release_free_heap
from tilewright.runtime.host.forks import undoing
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact
from tilewright.target import parse_target

if TYPE_CHECKING:
    from onnx import ModelProto
    from xdsl.dialects.builtin import ModuleOp

    from tilewright.compiler.pipeline import AfterPass
    from tilewright.passes.custom import Pipeline
    from tilewright.passes.schedule.choices import Choices

__all__ = ["build", "compile"]


@contextmanager
def collector_paused() -> Generator[None]:
    """Pauses the garbage collector, which would keep scanning the IR's millions of live objects."""
    enabled = gc.isenabled()
    try:
        with undoing(gc.enable) if enabled else nullcontext():
            gc.disable()
            yield
    finally:
        if enabled:
            gc.collect(0)  # The next allocation would do this anyway.
        release_free_heap()


@contextmanager
def applying(records: Mapping[str, Sequence[Config]]) -> Generator[Choices]:
    """Makes the compiles inside this context apply a tuning log's records."""
    from tilewright.passes.schedule.choices import Choices

    choices = Choices(records)
    with choices.in_force():
        yield choices
    for problem in choices.stale:
        keep_out()  # A cached result would not repeat the warning.
        with progress.hidden():
            warn(f"skipped a stale tuning record for {problem}; tune the model again")


def checked_shapes(input_shapes: Any) -> dict[str, tuple[int | str | None, ...] | None]:
    if input_shapes is None or (isinstance(input_shapes, list | tuple) and not input_shapes):
        return {}
    if not isinstance(input_shapes, Mapping):
        raise Error("input_shapes must map input names to shapes, as in {'x': (1, 3, 224, 224)}")
    shapes: dict[str, tuple[int | str | None, ...] | None] = {}
    for name, shape in cast(Mapping[str, Any], input_shapes).items():
        if shape is None:  # Leaves out an optional input.
            shapes[str(name)] = None
            continue
        dims: list[Any] = (
            list(shape) if hasattr(shape, "__iter__") and not isinstance(shape, str) else [-1]
        )
        if not all(
            d is None
            or (d and isinstance(d, str))
            or (isinstance(d, Integral) and 0 <= int(d) < 1 << 63)
            for d in dims
        ):
            raise Error(
                f"input_shapes gives {name!r} the shape {shape!r}; "
                "each dimension must be a size, a name or None"
            )
        shapes[str(name)] = tuple(int(d) if isinstance(d, Integral) else d for d in dims)
    return shapes


def checked_states(states: Any) -> dict[str, str]:
    given: Any = {} if states is None else states
    pairs = list(cast(Mapping[Any, Any], given).items()) if isinstance(given, Mapping) else None
    if pairs is None or not all(isinstance(name, str) for pair in pairs for name in pair):
        raise Error("states must map input names to output names, as in {'past': 'present'}")
    return dict(pairs)


def checked_level(opt_level: Any) -> int:
    if not isinstance(opt_level, Real) or opt_level not in (0, 1, 2, 3):
        raise Error(f"opt_level must be 0, 1, 2 or 3, not {opt_level!r}")
    return int(float(opt_level))


def _is_module(model: object) -> bool:
    """Whether the model is an xDSL module, found without importing xDSL."""
    return type(model).__module__.startswith("xdsl")


def read_if_ir(model: Any) -> Any:
    """The module in a `.mlir` file, with its weights. Any other model is returned as it is."""
    if not isinstance(model, str | os.PathLike):
        return model
    if (path := as_path(cast(Any, model))).suffix.lower() != ".mlir":
        return cast(Any, model)
    from tilewright.compiler.ir_files import read_module

    return read_module(path)


def _without_cores(fields: list[tuple[str, object]]) -> dict[str, object]:
    return {name: value for name, value in fields if name != "cores"}


def compile(
    model: str | os.PathLike[str] | bytes | ModelProto | ModuleOp | ExportedProgram,
    target: str = "llvm",
    input_shapes: Mapping[str, Sequence[int | str | None] | None] | None = None,
    opt_level: int = 3,
    tuning_log: str | os.PathLike[str] | None = None,
    *,
    keep_params_as_input: bool = False,
    equal_by_name: bool = True,
    states: Mapping[str, str] | None = None,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
) -> Module:
    """Compile an ONNX model, a `torch.export` program, or IR as an xDSL module or a `.mlir` file.

    `input_shapes` overrides inputs' shapes. In `{"x": (1, "n", None)}`, the first dimension is
    fixed, the second equals every other `n`, and the third is independent of all others. With
    `equal_by_name=False`, dimensions of one name may differ too, as in ONNX Runtime.
    `opt_level` goes from 0, with no graph optimization, to 3. `tuning_log` is a log of `tw.tune`.
    It defaults to `$TILEWRIGHT_TUNING_LOG`, and `""` applies none.
    `states` maps inputs to the outputs that give their values for the next run. See `tw.State`.

    `pipeline` is the passes to run, or a function that makes them from the default list.
    `after_pass(name, module)` sees the IR after each pass. Either one bypasses the cache.
    """
    opt_level = checked_level(opt_level)
    if after_pass is not None and not callable(cast(object, after_pass)):
        raise Error(f"after_pass must be a function of a name and a module, not {after_pass!r}")
    name = Path(model).name if isinstance(model, str | Path) else "a model"
    model = onnx_if_pytorch(read_if_ir(model))
    machine, shapes = parse_target(str(target)), checked_shapes(input_shapes)
    keep_params_as_input = flag(keep_params_as_input, "keep_params_as_input")
    equal_by_name = flag(equal_by_name, "equal_by_name")
    states = checked_states(states)
    if states and keep_params_as_input:
        raise Error("a model with states keeps its weights; compile without keep_params_as_input")
    records = to_apply(tuning_log, machine)

    @progress.working(f"compiling {name}")
    @collector_paused()
    def run() -> Artifact:
        with quick_imports():
            from tilewright.compiler.pipeline import compile_model

        with applying(records) if records else nullcontext():
            return compile_model(
                model,
                machine,
                shapes,
                opt_level,
                keep_params_as_input,
                pipeline,
                after_pass,
                equal_by_name=equal_by_name,
                states=states,
            )

    if _is_module(model) or pipeline is not None or after_pass:
        return Module.from_artifact(run())
    options = {
        # A CPU's code is the same for any number of threads.
        "target": asdict(machine, dict_factory=dict if machine.gpu else _without_cores),
        "shapes": shapes,
        "level": opt_level,
        "keep": keep_params_as_input,
        "equal": equal_by_name,
        "states": list(states.items()),  # Their order matters.
        "tuning": records,
    }
    return cached(cast(Any, model), options, run)


def build(functions: str | ModuleOp, target: str = "llvm") -> Module:
    """Compile IR, as text or as a module. An uncalled `tir.func` takes its buffers as arguments."""
    from tilewright.compiler.pipeline import parse_module

    if not isinstance(functions, str) and not _is_module(functions):
        raise Error(f"tw.build takes IR, as text or a module, not {type(functions).__name__}")
    return compile(parse_module(functions) if isinstance(functions, str) else functions, target)
