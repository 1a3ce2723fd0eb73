"""A language model: its compiled graphs, its tokenizer and its settings."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypedDict, Unpack, cast

from numpy.typing import ArrayLike

from tilewright.errors import Error
from tilewright.llm.config import Config, at_least
from tilewright.llm.folder import open_folder
from tilewright.llm.generation import Generation, Plan
from tilewright.llm.networks import Networks, compile_networks
from tilewright.llm.sampling import Sampler
from tilewright.llm.sequence import Sequence, check_room, token_list
from tilewright.llm.streaming import Detokenizer
from tilewright.llm.tokenizer import Message, Tokenizer
from tilewright.runtime import arguments

CHUNK_SIZE = 512
"""Enough rows to hide the reading of the weights, while the activations stay small."""


class Options(TypedDict, total=False):
    """Those of `Model.generate` and `Chat.send`. `None` stands for the model's own setting."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    repetition_penalty: float | None
    seed: int | None
    stop: str | Iterable[str] | None


def load(
    folder: str | os.PathLike[str],
    target: str = "llvm",
    *,
    variant: str = "",
    context_length: int | None = None,
    chunk_size: int = CHUNK_SIZE,
) -> Model:
    """Compile the model in a folder or of a Hugging Face name, or find it in the compile cache.

    `variant` picks among several files, as "q4" does `model_q4.onnx`. `context_length` replaces
    the config's. `chunk_size` is the most tokens of a prompt that go into one run.
    """
    chunk_size = at_least(chunk_size, "chunk_size", 1)
    if context_length is not None:
        context_length = at_least(context_length, "context_length", 1)
    path, config, graphs = open_folder(folder, arguments.text(variant, "variant"))
    context_length = context_length or config.context_length
    networks = compile_networks(path, graphs, config, str(target), chunk_size)
    return Model(path, config, networks, context_length)


def _stop_strings(value: Any, name: str) -> list[str]:
    is_several = isinstance(value, Iterable) and not isinstance(value, str)
    strings: list[Any] = list(cast(Any, value)) if is_several else [value] * (value is not None)
    if not all(isinstance(x, str) and x for x in strings):
        raise Error(f"{name} must be a string or a list of strings, none of them empty")
    return strings


def _messages(given: Any) -> list[Message]:
    messages: list[Any] = list(cast(Any, given)) if isinstance(given, list | tuple) else []
    if not messages or not all(isinstance(x, Mapping) and "role" in x for x in messages):
        raise Error(
            "a prompt must be a string, or a list of messages such as "
            "{'role': 'user', 'content': 'Hello'}"
        )
    return [dict(x) for x in messages]


class Model:
    """What `load` returns. Any number of sequences and threads may share it."""

    def __init__(
        self, folder: Path, config: Config, networks: Networks, context_length: int | None
    ) -> None:
        self.folder, self.context_length = folder, context_length
        self._config, self._networks = config, networks

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """It is loaded at its first use, since a caller who has token ids needs none."""
        return Tokenizer(self.folder)

    @property
    def has_chat_template(self) -> bool:
        return self._tokenizer.template is not None

    def encode(self, prompt: str | Iterable[Message]) -> list[int]:
        """The token ids of a text, or of messages as the chat template writes them."""
        if isinstance(prompt, str):
            return self._tokenizer.encode(prompt)
        return self._tokenizer.encode_chat(_messages(prompt))

    def decode(self, token_ids: ArrayLike) -> str:
        return self._tokenizer.decode(token_list(token_ids, self._networks.vocabulary_size))

    def start(self, source_ids: ArrayLike | None = None) -> Sequence:
        """An empty sequence. An encoder-decoder needs the token ids that its encoder reads."""
        if source_ids is not None and not self._networks.encoder:
            raise Error("the model has no encoder; call start(), and feed the sequence its tokens")
        source = token_list(
            [] if source_ids is None else source_ids, self._networks.vocabulary_size
        )
        if self._networks.encoder and not source:
            raise Error("the model has an encoder; pass its tokens, as start(model.encode(text))")
        check_room(len(source), self.context_length)
        return Sequence(self._networks, self.context_length, source)

    def generate(
        self, prompt: str | Iterable[Message], *, raw: bool = False, **options: Unpack[Options]
    ) -> Generation:
        """Answer a prompt. If the model has a chat template, a string is a user's message.

        With `raw`, a string is continued as it is.
        """
        if isinstance(prompt, str) and not raw and self.has_chat_template:
            prompt = [{"role": "user", "content": prompt}]
        return self._answer(prompt, options)[0]

    def chat(self, system: str | None = None) -> Chat:
        """A conversation that keeps its cache from one message to the next."""
        if not self.has_chat_template:
            raise Error(f"{self.folder} has no chat template; use generate")
        chat = Chat(self._answer)
        if system is not None:
            chat.messages.append({"role": "system", "content": arguments.text(system, "system")})
        return chat

    def _plan(self, options: Options) -> Plan:
        if unknown := options.keys() - Options.__optional_keys__:
            known = ", ".join(sorted(Options.__optional_keys__))
            raise Error(f"there is no option {min(unknown)!r}; the options are {known}")
        config, limit, stop = self._config, options.get("max_tokens"), options.get("stop")
        keys = ("temperature", "top_k", "top_p", "repetition_penalty")
        ends = config.end_tokens | {x for x in [self._tokenizer.end_token] if x is not None}
        stops = _stop_strings(*config.find("stop_strings") if stop is None else (stop, "stop"))
        return Plan(
            Sampler.of(config, options.get("seed"), **{key: options.get(key) for key in keys}),
            config.integer("max_new_tokens") if limit is None else at_least(limit, "max_tokens", 0),
            stops,
            frozenset(x for x in map(self._tokenizer.hidden_token, stops) if x is not None),
            ends,
        )

    def _answer(
        self,
        prompt: str | Iterable[Message],
        options: Options,
        sequence: Sequence | None = None,
        on_text: Callable[[str], object] | None = None,
    ) -> tuple[Generation, Sequence]:
        """Checks everything before it touches `sequence`, whose start it reuses if it can."""
        plan, tokens = self._plan(options), self.encode(prompt)
        if not tokens:
            raise Error("the prompt has no tokens; pass some text")
        check_room(len(token_list(tokens, self._networks.vocabulary_size)), self.context_length)
        # An answer is a text of its own, but a continuation may begin with a space.
        before = tokens if isinstance(prompt, str) else []
        if self._networks.encoder:
            sequence, tokens, before = self.start(tokens), self._config.decoder_prompt, []
        elif sequence is None:
            sequence = self.start()
        detokenizer = Detokenizer(self._tokenizer.decode, before)
        return Generation(sequence, tokens, plan, detokenizer, on_text), sequence


class Chat:
    """What `Model.chat` returns. One thread may use it at a time."""

    def __init__(self, answer: Callable[..., tuple[Generation, Sequence]]) -> None:
        self.messages: list[dict[str, Any]] = []
        """The conversation so far, which may be edited between answers."""
        self._answer = answer
        self._sequence: Sequence | None = None
        self._last: Generation | None = None

    def send(self, text: str, **options: Unpack[Options]) -> Generation:
        """Answer a user's message. An earlier answer that is not finished ends where it is."""
        question = {"role": "user", "content": arguments.text(text, "a message")}
        answer = {"role": "assistant", "content": ""}
        keep = partial(answer.__setitem__, "content")
        generation, self._sequence = self._answer(
            [*self.messages, question], options, self._sequence, keep
        )
        if self._last is not None:
            self._last.close()
        self._last = generation
        self.messages += [question, answer]
        return generation
