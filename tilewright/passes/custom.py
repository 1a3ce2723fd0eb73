"""A pipeline of the user's own, from text, from a list, or by editing the default one."""

from collections.abc import Callable, Sequence
from dataclasses import fields, replace
from typing import Any, TypeAlias, cast

from xdsl.passes import ModulePass
from xdsl.universe import Universe
from xdsl.utils.arg_spec import parse_pipeline
from xdsl.utils.exceptions import ArgSpecParseError

from tilewright.errors import Error
from tilewright.passes.pipelines import PASSES, default_pipeline
from tilewright.target import Target

Passes: TypeAlias = str | Sequence[str | ModulePass]
Pipeline: TypeAlias = Passes | Callable[[list[ModulePass]], Passes]


def _pass_named(name: str) -> type[ModulePass]:
    if name in PASSES:
        return PASSES[name]
    if name in (installed := Universe.get_multiverse().all_passes):
        return installed[name]()
    raise Error(f"there is no pass {name!r}; Tilewright's own are {', '.join(sorted(PASSES))}")


def _parse(text: str, target: Target) -> list[ModulePass]:
    passes: list[ModulePass] = []
    try:
        for spec in parse_pipeline(text):
            step = _pass_named(spec.name).from_pass_spec(spec)
            takes_target = spec.name in PASSES and any(x.name == "target" for x in fields(step))
            left_out = takes_target and "target" not in spec.parameters
            passes.append(replace(step, target=target.text) if left_out else step)
    except (ArgSpecParseError, ValueError) as error:
        raise Error(f"cannot read the pipeline {text!r}: {error}") from None
    return passes


def choose_passes(pipeline: Pipeline | None, target: Target, opt_level: int) -> list[ModulePass]:
    if pipeline is None:
        return default_pipeline(target, opt_level)
    chosen: Any = pipeline
    if callable(chosen) and not isinstance(chosen, type):
        chosen = chosen(default_pipeline(target, opt_level))
    passes: list[ModulePass] = []
    for item in cast(Sequence[object], chosen if isinstance(chosen, list | tuple) else [chosen]):
        if not isinstance(item, str | ModulePass):
            raise Error(
                f"a pipeline cannot hold {item!r}; give a list of pass names and instances of "
                "ModulePass, or a function that returns one"
            )
        passes += _parse(item, target) if isinstance(item, str) else [item]
    return passes
