"""The provider's options, which ONNX Runtime passes on as text."""

import ast
from collections.abc import Mapping
from dataclasses import asdict, dataclass

from tilewright.compiler.driver import checked_level, checked_shapes
from tilewright.compiler.tuning_log import Config, to_apply
from tilewright.errors import Error
from tilewright.target import Target, parse_target

# `worker.py` reads `report`, and `native/contexts.c` reads `run_compiled_models`.
_NAMES = ("target", "opt_level", "input_shapes", "tuning_log", "report", "run_compiled_models")


@dataclass(frozen=True)
class Settings:
    """All that decides how a graph is compiled."""

    target: Target
    level: int
    shapes: dict[str, tuple[int | str | None, ...] | None]
    tuning: dict[str, list[Config]]

    def as_json(self) -> dict[str, object]:
        return asdict(self)


def _literal(options: Mapping[str, str], name: str, default: str, example: str) -> object:
    try:
        return ast.literal_eval(options.get(name, default).strip())
    except (SyntaxError, TypeError, ValueError):
        raise Error(f"cannot read the option {name}={options[name]}; write {example}") from None


def parse_settings(options: Mapping[str, str]) -> Settings:
    if unknown := options.keys() - set(_NAMES):
        raise Error(f"the provider has no option {min(unknown)!r}; use {', '.join(_NAMES)}")
    target = parse_target(options.get("target", "llvm"))
    if target.gpu:
        raise Error("the provider runs on the CPU; for a GPU, use tilewright.ort.InferenceSession")
    return Settings(
        target,
        checked_level(_literal(options, "opt_level", "3", "0, 1, 2 or 3")),
        checked_shapes(_literal(options, "input_shapes", "{}", "{'x': [1, 3, None, None]}")),
        to_apply(options.get("tuning_log"), target),
    )
