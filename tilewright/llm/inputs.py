"""What the inputs of a language model's graphs mean. Exporters agree on their names."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

Part: TypeAlias = Literal["encoder", "decoder", "first", "next"]
"""What a graph is compiled as. Some exports split the decoder in two: `first` starts a cache, and
`next` adds one token to it. That one was traced on one token, and may have no causal mask."""

TOKENS = ("input_ids", "decoder_input_ids")
POSITIONS = ("position_ids", "cache_position")
USE_CACHE = "use_cache_branch"
"""Chooses between the two graphs that Optimum has merged into one file."""
WANTS_LOGITS = "wants_logits"
"""Our own input. It has one element to ask for the last token's logits, or none."""
SOURCE_STATES, SOURCE_MASK = "encoder_hidden_states", "encoder_attention_mask"


class Step(NamedTuple):
    tokens: list[int]
    past: int
    """How many tokens came before them."""
    wants_logits: bool = True

    @property
    def total(self) -> int:
        return self.past + len(self.tokens)


def _positions(step: Step) -> ArrayLike:
    return np.arange(step.past, step.total)


def _mask(step: Step) -> ArrayLike:
    return np.ones(step.total, np.int64)


MADE_FOR_EACH_STEP: dict[str, Callable[[Step], ArrayLike]] = {
    **dict.fromkeys(TOKENS, lambda step: step.tokens),
    **dict.fromkeys(("attention_mask", "decoder_attention_mask"), _mask),
    **dict.fromkeys(POSITIONS, _positions),
    "token_type_ids": lambda step: [0] * len(step.tokens),
    "past_sequence_length": lambda step: step.past,
    "num_logits_to_keep": lambda step: 1,
    USE_CACHE: lambda step: step.past > 0,
    WANTS_LOGITS: lambda step: [0] * step.wants_logits,
}
"""Each gives a scalar or a vector. Leading axes of 1 are added to suit the graph."""


def cache_entry(name: str) -> str | None:
    """What a cache's input and output share: `past_key_values.0.key` and `present.0.key`."""
    found = re.fullmatch(r"(?:past|present)(?:_key_values)?([._].+)", name)
    return found[1] if found and name not in MADE_FOR_EACH_STEP else None


def is_about_source(entry: str) -> bool:
    """Whether a cache entry holds the encoder's keys or values, which never change."""
    return re.search(r"[._](encoder|cross)[._]", entry) is not None
