"""Chooses the next token from logits."""

import math
import random
from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.llm.config import Config, at_least
from tilewright.runtime.arguments import finite

_DEFAULT_TOP_K = 50
"""That of transformers and of onnxruntime-genai, for a model that gives none."""


def _number(
    value: object, name: str, *, may_be_zero: bool = False, most: float = math.inf
) -> float:
    if not 0 <= (number := finite(value, name)) <= most or not (number or may_be_zero):
        limits = ["at least 0" if may_be_zero else "above 0", f"at most {most}"]
        raise Error(f"{name} must be {' and '.join(limits[: 1 + (most < math.inf)])}, not {value}")
    return number


def _greatest(values: Array, count: int) -> Array:
    """The places of the `count` greatest values, and of any that tie with the last of them."""
    # The maxima of groups give a bound cheaply, and few values are above it.
    size = max(len(values) // (16 * count), 1)
    maxima = values[: len(values) // size * size].reshape(size, -1).max(axis=0)
    places = np.flatnonzero(values >= np.partition(maxima, -count)[-count])
    return places[values[places] >= np.partition(values[places], -count)[-count]]


@dataclass(frozen=True)
class Sampler:
    temperature: float
    """0 takes the likeliest token."""
    top_k: int
    """0 keeps all tokens."""
    top_p: float
    repetition_penalty: float
    generator: random.Random

    @classmethod
    def of(cls, config: Config, seed: int | None, **given: Any) -> Self:
        """`given` has the caller's value for each setting, or `None` for the model's own."""

        def setting(key: str, default: float) -> tuple[Any, str]:
            value, name = config.find(key) if given[key] is None else (given[key], key)
            return default if value is None else value, name

        if not isinstance((own := config.find("do_sample"))[0], bool | None):
            raise Error(f"{own[1]} must be true or false, not {own[0]!r}")
        penalty = _number(*setting("repetition_penalty", 1))
        generator = random.Random(None if seed is None else at_least(seed, "seed", 0))
        if not own[0] and all(given[key] is None for key in ("temperature", "top_k", "top_p")):
            return cls(0, 0, 1, penalty, generator)
        top_k = at_least(*setting("top_k", _DEFAULT_TOP_K), 0)
        if top_k == 1 and not own[0] and given["top_k"] is None:
            top_k = _DEFAULT_TOP_K  # That 1 only says "greedy" again, which the caller overrode.
        return cls(
            _number(*setting("temperature", 1), may_be_zero=True),
            top_k,
            _number(*setting("top_p", 1), may_be_zero=True, most=1),
            penalty,
            generator,
        )

    def choose(self, logits: Array, seen: Collection[int]) -> int:
        """`seen` has the tokens that the penalty applies to. This may change `logits`."""
        if (penalty := self.repetition_penalty) != 1:
            places = np.fromiter(seen, np.intp, len(seen))
            own = logits[places]
            logits[places] = np.where(own > 0, own / penalty, own * penalty)
        best = int(np.argmax(logits))
        if not math.isfinite(peak := logits[best]):
            raise Error(
                f"the model gave the logit {peak}; if it is in float16, try a float32 export"
            )
        if self.temperature == 0:
            return best
        tokens, weights = self._candidates(logits, peak)
        running = weights.cumsum(dtype=np.float64)
        # The point lies below the total, so the token that is found has a weight above 0.
        place = bisect_right(running, self.generator.random() * running[-1])
        return place if tokens is None else int(tokens[place])

    def _candidates(self, logits: Array, peak: float) -> tuple[Array | None, Array]:
        """The tokens that top-k and then top-p keep, or `None` for all, and their weights."""
        tokens = None
        if 0 < self.top_k < len(logits):
            tokens = _greatest(logits, self.top_k)
            logits = logits[tokens]
        with np.errstate(over="ignore", under="ignore"):
            weights = np.exp((logits - peak) / max(self.temperature, 1e-30))
        if self.top_p == 1:
            return tokens, weights
        total = float(weights.sum())
        # Tokens below this share cannot add up to what top-p leaves out, and need no sorting.
        likely = np.flatnonzero(weights >= min((1 - self.top_p) * total / len(weights), 1))
        falling = np.sort(weights[likely])[::-1]
        count = falling.cumsum(dtype=np.float64).searchsorted(self.top_p * total)
        kept = likely[weights[likely] >= falling[min(count, len(falling) - 1)]]
        return kept if tokens is None else tokens[kept], weights[kept]
