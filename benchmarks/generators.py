"""The engines of the generation benchmark. Each class but the last is held by a worker."""

import json
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Any, Self

import numpy as np

from benchmarks.engines import import_tilewright, onnxruntime_session
from benchmarks.session import status_megabytes
from benchmarks.worker import Failure, die_with_parent
from benchmarks.zoo import Array

TIMED_TOKENS, _WARM_UP_TOKENS = 16, 4
_CHUNK = 512
"""Without this setting, onnxruntime-genai holds the logits of a whole long prompt at once."""
_ROOM = TIMED_TOKENS + _WARM_UP_TOKENS + 2


class _Generator:
    """A subclass has `start`, `feed`, `cut` and `continue_greedily` for its own sequences."""

    def __init__(self) -> None:
        self._held: dict[int, tuple[Any, int]] = {}

    def hold(self, tokens: list[int]) -> None:
        """Read a context, after which `token_seconds` can time tokens."""
        sequence = self.start(len(tokens) + _ROOM)
        self.feed(sequence, tokens)
        self._held[len(tokens)] = sequence, tokens[-1]

    def prompt_seconds(self, tokens: list[int]) -> float:
        sequence = self.start(len(tokens) + _ROOM)
        start = time.perf_counter()
        self.feed(sequence, tokens)
        return time.perf_counter() - start

    def token_seconds(self, depth: int) -> float:
        sequence, last = self._held[depth]
        for count in (_WARM_UP_TOKENS, TIMED_TOKENS):
            self.cut(sequence, depth - 1)
            logits = self.feed(sequence, [last])
            start = time.perf_counter()
            self.continue_greedily(sequence, logits, count)
        return (time.perf_counter() - start) / count

    def logits(self, prompt: list[int], answer: list[int]) -> Array:
        """Those for each token of a given answer, which is fed a token at a time."""
        sequence = self.start(len(prompt) + len(answer) + _ROOM)
        parts = [prompt, *([token] for token in answer[:-1])]
        return np.stack([self.feed(sequence, part) for part in parts])

    def megabytes(self, field: str) -> float:
        return status_megabytes(field)


class Tilewright(_Generator):
    name = "tilewright"

    def __init__(self, folder: Path, threads: int, cache: str) -> None:
        super().__init__()
        self._model = import_tilewright(threads, cache).llm.load(folder)

    def start(self, room: int) -> Any:
        return self._model.start()

    def feed(self, sequence: Any, tokens: list[int]) -> Array:
        return sequence.feed(tokens)

    def cut(self, sequence: Any, length: int) -> None:
        sequence.truncate(length)

    def continue_greedily(self, sequence: Any, logits: Array, count: int) -> None:
        for _ in range(count):
            logits = sequence.feed([int(logits.argmax())])

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        sequence, tokens = self._model.start(), list(prompt)
        for _ in range(count):
            tokens.append(int(sequence.feed(tokens[len(sequence) :]).argmax()))
        return tokens[len(prompt) :]

    def encode(self, question: str) -> list[int]:
        has_template = self._model.has_chat_template
        return self._model.encode(_messages(question) if has_template else question)

    def converse(self, question: str, count: int) -> str:
        prompt = _messages(question) if self._model.has_chat_template else question
        return "".join(self._model.generate(prompt, max_tokens=count))


def _messages(question: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": "Be exact."}, {"role": "user", "content": question}]


class GenAi(_Generator):
    name = "onnxruntime-genai"

    def __init__(self, folder: Path, threads: int, cache: str) -> None:
        super().__init__()
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"
        import onnxruntime_genai as genai

        genai.disable_telemetry_events()
        config = genai.Config(str(folder))
        options = {"session_options": {"intra_op_num_threads": threads}}
        config.overlay(
            json.dumps({"model": {"decoder": options}, "search": {"chunk_size": _CHUNK}})
        )
        self._genai, self._model = genai, genai.Model(config)

    def start(self, room: int) -> Any:
        """Its cache is no larger than it must be, and no token ends the answer."""
        settings = self._genai.GeneratorParams(self._model)
        settings.set_search_options(max_length=room, min_length=room, do_sample=False)
        return self._genai.Generator(self._model, settings)

    def feed(self, sequence: Any, tokens: list[int]) -> Array:
        sequence.append_tokens(tokens)
        return sequence.get_logits()[0, -1]

    def cut(self, sequence: Any, length: int) -> None:
        sequence.rewind_to(length)

    def continue_greedily(self, sequence: Any, logits: Array, count: int) -> None:
        for _ in range(count + 1):  # The first only chooses from the logits that it has.
            sequence.generate_next_token()

    def converse(self, question: str, count: int, prompt: list[int]) -> str:
        tokenizer = self._genai.Tokenizer(self._model)
        tokenizer.encode(question)
        sequence = self.start(len(prompt) + count)
        self.continue_greedily(sequence, self.feed(sequence, prompt), count - 1)
        return tokenizer.decode(sequence.get_sequence(0)[len(prompt) :])


class Reference:
    """Plain ONNX Runtime, which gets the whole cache as inputs for each token."""

    def __init__(self, folder: Path, threads: int) -> None:
        self._decoder = json.loads((folder / "genai_config.json").read_bytes())["model"]["decoder"]
        self._session = onnxruntime_session(folder / self._decoder["filename"], threads, None)

    def greedy(self, prompt: list[int], count: int) -> tuple[list[int], Array]:
        """The tokens, and the logits from which each was chosen."""
        names = [x.name for x in self._session.get_inputs()]
        empty = (1, self._decoder["num_key_value_heads"], 0, self._decoder["head_size"])
        cache = {name: np.zeros(empty, np.float32) for name in names if name.startswith("past")}
        outputs = ["logits", *(name.replace("past_key_values", "present") for name in cache)]
        tokens, new, rows = list(prompt), prompt, []
        for _ in range(count):
            positions = np.arange(len(tokens))[None]
            feeds = cache | {
                "input_ids": np.int64([new]),
                "attention_mask": np.ones_like(positions),
                "position_ids": positions[:, -len(new) :],
            }
            logits, *present = self._session.run(outputs, {name: feeds[name] for name in names})
            rows.append(logits[0, -1])
            new, cache = [int(rows[-1].argmax())], dict(zip(cache, present, strict=True))
            tokens += new
        return tokens[len(prompt) :], np.stack(rows)


class LlamaBench:
    """One test of `llama-bench`, which is frozen between rounds so that it reads its context once.

    It makes two runs for each round. It is frozen in the first, whose time is then dropped, and
    which warms it up for the second.
    """

    def __init__(self, model: Path, threads: int, rounds: int, test: list[str]) -> None:
        settings = ["-t", str(threads), "-r", str(2 * rounds), "-o", "json", "-ngl", "0"]
        self._process = subprocess.Popen(
            ["llama-bench", "-m", model, *settings, *test, "--progress", "--no-warmup"],
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            errors="replace",
            preexec_fn=die_with_parent,
        )
        self._runs, self._last_line = 0, ""
        self._run_until(1)

    def round(self) -> None:
        self._run_until(self._runs + 2)

    def seconds(self) -> list[float]:
        """Those of each round, once all have been run."""
        printed, _ = self._process.communicate()
        if self._process.returncode:
            raise Failure(f"llama-bench failed: {self._last_line}")
        (result,) = json.loads(printed)
        return [nanoseconds / 1e9 for nanoseconds in result["samples_ns"][1::2]]

    def _run_until(self, run: int) -> None:
        self._process.send_signal(signal.SIGCONT)
        for line in self._process.stderr:
            self._last_line = line.strip()
            self._runs += bool(re.search(r"(prompt|generation) run \d+/", line))
            if self._runs == run:
                self._process.send_signal(signal.SIGSTOP)
                return

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._process:
            self._process.kill()
