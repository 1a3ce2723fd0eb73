"""A growing list of tokens, and the model's cache for them."""

from __future__ import annotations

import copy
import threading

import numpy as np
from numpy.typing import ArrayLike

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.llm import inputs
from tilewright.llm.inputs import Step, cache_entry
from tilewright.llm.networks import Network, Networks
from tilewright.runtime.arguments import whole
from tilewright.runtime.execution.state import State


def token_list(token_ids: ArrayLike, vocabulary_size: int | None) -> list[int]:
    """One id, a vector of them or a batch of one, as a list."""
    try:
        array = np.atleast_1d(np.asarray(token_ids))
    except (TypeError, ValueError):
        array = np.array([None])
    if array.size and (array.dtype.kind not in "iu" or array.shape[-1] != array.size):
        raise Error("token ids must be one list of integers; model.encode makes them from text")
    tokens: list[int] = array.reshape(-1).tolist()
    limit = vocabulary_size or 2**31
    if tokens and not 0 <= min(tokens) <= max(tokens) < limit:
        wrong = next(x for x in tokens if not 0 <= x < limit)
        raise Error(f"the token id {wrong} is not from 0 to {limit - 1}; use the model's tokenizer")
    return tokens


def check_room(count: int, context_length: int | None) -> None:
    if context_length is not None and count > context_length:
        raise Error(
            f"{count} tokens are more than the context length of {context_length}; shorten the "
            "text, or begin anew"
        )


class Sequence:
    """What `Model.start` returns. Calls on one sequence wait for each other."""

    def __init__(self, networks: Networks, context_length: int | None, source: list[int]) -> None:
        self._networks, self.context_length = networks, context_length
        self._vocabulary_size = networks.vocabulary_size
        self._lock = threading.Lock()
        self._tokens: list[int] = []
        self._state: State | None = None
        self._is_in_step = False
        """Whether the state holds exactly these tokens. After a cut or a failure it has more."""
        self._most_read = 0
        """How many tokens the state has read, if the last `feed` ran to its end."""
        self._source = source
        self._given: dict[str, Array] = {}

    @property
    def tokens(self) -> list[int]:
        """A copy of the tokens that were fed."""
        return list(self._tokens)

    def __len__(self) -> int:
        return len(self._tokens)

    def feed(self, token_ids: ArrayLike) -> Array:
        """Appends tokens, and returns the last one's logits. If it fails, it appends none."""
        if not (new := token_list(token_ids, self._vocabulary_size)):
            raise Error("there are no logits without a token; feed at least one")
        with self._lock:
            check_room(len(self._tokens) + len(new), self.context_length)
            held = self._rewind()
            self._is_in_step, self._most_read = False, len(self._tokens) + len(new)
            logits = self._read(self._tokens[held:] + new, held)
            self._tokens += new
            self._is_in_step = True
        return logits.reshape(-1).astype(np.float32, copy=False)

    def truncate(self, length: int) -> None:
        """Keeps only the first `length` tokens."""
        with self._lock:
            if not 0 <= (length := whole(length, "the length")) <= len(self._tokens):
                raise Error(f"cannot cut {len(self)} tokens to {length}; pass 0 to {len(self)}")
            self._is_in_step &= length == len(self._tokens)
            del self._tokens[length:]

    def copy(self) -> Sequence:
        """A sequence with the same tokens and a cache of its own."""
        with self._lock:
            other = copy.copy(self)
            other._lock, other._tokens = threading.Lock(), list(self._tokens)
            other._state = None if self._state is None else self._state.copy()
        return other

    def _rewind(self) -> int:
        """Drops from the state what is not in the sequence. Returns how many tokens it holds."""
        if self._state is None or (decoder := self._networks.decoder) is None:
            return 0
        if not self._is_in_step:
            if not self._tokens or not self._keeps_each_token(self._state, decoder):
                self._state = None  # It is computed again from the start.
                return 0
            self._state.truncate(len(self._tokens))
        return len(self._tokens)

    def _keeps_each_token(self, state: State, decoder: Network) -> bool:
        """A recurrent state does not, and nor does a sliding window that is full."""
        return all(
            x.axis is not None and (x.room or shape[x.axis] >= self._most_read)
            for x, shape in zip(decoder.lib.states, state.shapes(), strict=True)
        )

    def _read(self, tokens: list[int], past: int) -> Array:
        networks, decoder = self._networks, self._networks.decoder
        if networks.encoder and not self._given:
            self._given = self._encode(networks.encoder)
        if networks.first and not past:
            return self._begin(networks.first, tokens)
        assert decoder is not None
        if self._state is None:
            self._state = decoder.lib.new_state()
        size = networks.chunk_size
        last = (len(tokens) - 1) // size * size
        for at in range(0, last, size):
            decoder.run(Step(tokens[at : at + size], past + at, False), self._given, self._state)
        return decoder.run(Step(tokens[last:], past + last), self._given, self._state)[0]

    def _encode(self, encoder: Network) -> dict[str, Array]:
        given = {inputs.SOURCE_STATES: encoder.run(Step(self._source, 0), {})[0]}
        for x in self._networks.reader.lib.inputs:
            if x.name == inputs.SOURCE_MASK:
                given[x.name] = np.ones((1, len(self._source)), dtypes.to_numpy(x.dtype))
        return given

    def _begin(self, first: Network, tokens: list[int]) -> Array:
        logits, *arrays = first.run(Step(tokens, 0), self._given)
        if decoder := self._networks.decoder:
            made = {cache_entry(x.name): array for x, array in zip(first.lib.outputs[1:], arrays)}
            initial = {x.name: made[cache_entry(x.name)] for x in decoder.lib.states}
            self._given = self._given | {key: made[key] for key in decoder.given if key in made}
            self._state = decoder.lib.new_state(initial)
        return logits
