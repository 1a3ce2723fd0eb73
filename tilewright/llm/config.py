"""What a folder's JSON files say about a model."""

import json
from pathlib import Path
from typing import Any, cast

from tilewright.errors import Error
from tilewright.runtime.arguments import whole

GENAI_CONFIG = "genai_config.json"
_LENGTH_KEYS = ("context_length", "max_position_embeddings", "n_positions", "max_seq_len", "n_ctx")


def read_file(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


def read_json(path: Path) -> dict[str, Any]:
    """The object in a file, which is empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        found = json.loads(read_file(path))
    except (ValueError, RecursionError) as error:
        raise Error(f"{path} is not JSON ({error}); correct it, or download it again") from None
    if not isinstance(found, dict):
        raise Error(f"{path} does not hold a JSON object; download it again")
    return cast(dict[str, Any], found)


def _section(values: dict[str, Any], key: str) -> dict[str, Any]:
    return cast(dict[str, Any], found) if isinstance(found := values.get(key), dict) else {}


class Config:
    """The settings of onnxruntime-genai's file and of transformers' two, in that order."""

    def __init__(self, folder: Path) -> None:
        paths = [folder / x for x in (GENAI_CONFIG, "generation_config.json", "config.json")]
        genai, generation, model = map(read_json, paths)
        self._sections = [
            (paths[0], _section(genai, "search")),
            (paths[0], _section(genai, "model")),
            (paths[0], _section(_section(genai, "model"), "decoder")),
            (paths[1], generation),
            (paths[2], model),
            (paths[2], _section(model, "text_config")),
        ]

    def find(self, key: str) -> tuple[Any, str]:
        """A value or `None`, and what to call it in an error."""
        found = ((x[key], f"{key} in {path}") for path, x in self._sections if key in x)
        return next((pair for pair in found if pair[0] is not None), (None, key))

    def integer(self, *keys: str, least: int = 0) -> int | None:
        """The value of the first of these keys that has one."""
        for value, name in map(self.find, keys):
            if value is not None:
                return at_least(value, name, least)
        return None

    @property
    def context_length(self) -> int | None:
        return self.integer(*_LENGTH_KEYS, least=1)

    @property
    def end_tokens(self) -> frozenset[int]:
        value, name = self.find("eos_token_id")
        listed = cast(list[Any], value) if isinstance(value, list) else [value]
        return frozenset(whole(x, name) for x in listed if x is not None)

    @property
    def decoder_prompt(self) -> list[int]:
        """The tokens with which an encoder-decoder begins every answer."""
        start = self.integer("decoder_start_token_id", "bos_token_id")
        if start is None:
            raise Error("the model has no decoder_start_token_id; add it to config.json")
        forced = self.integer("forced_bos_token_id")
        return [start] if forced is None else [start, forced]


def at_least(value: object, name: str, least: int) -> int:
    if (number := whole(value, name)) < least:
        raise Error(f"{name} must be at least {least}, not {number}")
    return number
