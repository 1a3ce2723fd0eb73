"""One answer, made a token at a time."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Literal

from tilewright.errors import Error
from tilewright.llm.sampling import Sampler
from tilewright.llm.sequence import Sequence
from tilewright.llm.streaming import Detokenizer, Stops
from tilewright.runtime.host.interrupts import postponing_ctrl_c


@dataclass(frozen=True)
class Plan:
    """How to choose an answer's tokens, and when to stop."""

    sampler: Sampler
    max_tokens: int | None
    stops: list[str]
    stop_tokens: frozenset[int]
    """The stop strings that are special tokens, and so never appear in the text."""
    end_tokens: frozenset[int]


def _common_length(first: list[int], second: list[int]) -> int:
    differences = (n for n, (a, b) in enumerate(zip(first, second)) if a != b)
    return next(differences, min(len(first), len(second)))


class Generation(Iterator[str]):
    """Yields an answer's text in pieces. The model runs only while the next piece is asked for."""

    def __init__(
        self,
        sequence: Sequence,
        prompt: list[int],
        plan: Plan,
        detokenizer: Detokenizer,
        on_text: Callable[[str], object] | None = None,
    ) -> None:
        # The last token is always fed, for its logits.
        kept = _common_length(sequence.tokens, prompt[:-1])
        sequence.truncate(kept)
        self._sequence: Sequence | None = sequence
        self._all, self._seen = list(prompt), set(prompt)
        self._plan, self._detokenizer, self._on_text = plan, detokenizer, on_text
        self._stops = Stops(plan.stops)
        self._error: Error | None = None
        self.text = ""
        self.tokens: list[int] = []
        self.finish_reason: Literal["end", "stop", "max_tokens", "context", "closed"] | None = None
        self.prompt_tokens, self.reused_tokens = len(prompt) - kept, kept
        self.prompt_seconds = self.seconds = 0.0
        if plan.max_tokens == 0:
            self._sequence, self.finish_reason = None, "max_tokens"

    def __next__(self) -> str:
        while (sequence := self._sequence) is not None:
            start = time.perf_counter()
            token = self._choose(sequence)
            with postponing_ctrl_c():  # So that the tokens, the text and the times always agree.
                piece = self._accept(token, sequence)
                self.text += piece
                if self._on_text:
                    self._on_text(self.text)
                if len(self.tokens) == 1:
                    self.prompt_seconds = time.perf_counter() - start
                else:
                    self.seconds += time.perf_counter() - start
            if piece:
                return piece
        error, self._error = self._error, None
        raise error or StopIteration

    def close(self) -> None:
        """Ends the answer where it is."""
        self._sequence, self.finish_reason = None, self.finish_reason or "closed"

    def _choose(self, sequence: Sequence) -> int:
        sequence.truncate(min(len(sequence), len(self._all) - 1))  # After Ctrl-C, it may be ahead.
        return self._plan.sampler.choose(sequence.feed(self._all[len(sequence) :]), self._seen)

    def _accept(self, token: int, sequence: Sequence) -> str:
        """Adds a token to the answer, and returns the text that can now be shown."""
        plan = self._plan
        self._all.append(token)
        self._seen.add(token)
        self.tokens.append(token)
        piece = "" if token in plan.end_tokens else self._detokenizer.add(token)
        if token in plan.end_tokens:
            self.finish_reason = "end"
        elif token in plan.stop_tokens:
            self.finish_reason = "stop"
        elif len(self.tokens) == plan.max_tokens:
            self.finish_reason = "max_tokens"
        elif len(sequence) == sequence.context_length:
            self.finish_reason = "context"
        is_last = self.finish_reason is not None
        piece = self._stops.add(piece + self._detokenizer.rest() if is_last else piece, is_last)
        if self._stops.found:
            self.finish_reason = "stop"
        if self.finish_reason == "context":  # It is raised once all the text has been yielded.
            self._error = Error(
                f"the answer reached the context length of {len(sequence)} tokens; shorten the "
                "text, lower max_tokens, or begin anew"
            )
        if self.finish_reason:
            self.close()
        return piece
