"""Lets a command take a dataclass of options as one parameter, which Typer cannot."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from typing import Any


def _parameters(function: Callable[..., object]) -> dict[str, inspect.Parameter]:
    return dict(inspect.signature(function, eval_str=True).parameters)


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Wraps a command so that Typer sees each dataclass parameter as one option for each field."""
    groups: dict[str, Callable[..., object]] = {}
    flat: dict[str, inspect.Parameter] = {}
    for name, parameter in _parameters(command).items():
        if isinstance(parameter.annotation, type) and is_dataclass(parameter.annotation):
            groups[name] = parameter.annotation
            flat |= _parameters(groups[name])
        else:
            flat[name] = parameter

    def call(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group(**{field: values.pop(field) for field in _parameters(group)})
        command(**values)

    by_keyword = [x.replace(kind=inspect.Parameter.KEYWORD_ONLY) for x in flat.values()]
    vars(call)["__signature__"] = inspect.Signature(by_keyword)
    call.__annotations__ = {name: parameter.annotation for name, parameter in flat.items()}
    call.__doc__ = command.__doc__
    return call
