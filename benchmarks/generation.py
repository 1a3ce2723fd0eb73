"""Text generation against onnxruntime-genai and llama.cpp. README.md describes the method."""

import os
import shutil
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.generators import TIMED_TOKENS, GenAi, LlamaBench, Reference, Tilewright
from benchmarks.measure import Options, Timing, error
from benchmarks.report import Row
from benchmarks.worker import Worker
from benchmarks.zoo import matches

_GGUF = {"int4": "q4_0.gguf", "fp32": "f16.gguf"}
"""Each form's folder, and llama.cpp's file that is compared with it."""
_FLASH_ATTENTION = {"llama.cpp": "off", "llama.cpp_flash": "on"}
_PROMPT, _DEPTHS = 512, (128, 2048)
_QUESTION = "Explain in detail why the sky is blue by day, and why it turns red at sunset."
_CONVERSATIONS, _SETTLED_AFTER, _ANSWER_TOKENS = 100, 10, 3


@dataclass(frozen=True)
class Case:
    """One model in one form, and what to measure of it."""

    folder: Path
    parts: tuple[str, ...]

    @property
    def name(self) -> str:
        return f"{self.folder.parent.name} {self.folder.name}"


def find_cases(folder: Path, models: Sequence[str], workloads: Sequence[str]) -> list[Case]:
    """`folder` holds models, or is one. A workload's name is as `int4-time`."""
    cases = []
    for model in [folder.resolve(), *sorted(folder.glob("*/"))]:
        for form in _GGUF:
            parts = tuple(part for part in _PARTS if matches(f"{form}-{part}", workloads))
            is_there = (model / form / "genai_config.json").is_file()
            if is_there and parts and matches(model.name, models):
                cases.append(Case(model / form, parts))
    return cases


Start = Callable[[type], Worker]


def generation(case: Case, options: Options) -> Iterator[Row]:
    """A language model's speed, answers and memory, against onnxruntime-genai and llama.cpp."""
    with TemporaryDirectory() as scratch:
        given = os.environ.get("TILEWRIGHT_CACHE_DIR", "").strip()
        cache = scratch if given.lower() in ("", "off") else given

        def start(engine: type) -> Worker:
            return Worker(engine, case.folder, options.threads, cache)

        with start(Tilewright) as first:  # This compiles, so the others start from a warm cache.
            prompt = first.call("encode", _QUESTION)
        for part in case.parts:
            yield from _PARTS[part](case.folder, start, prompt, options)


def _beside_peers(measure: str, figures: dict[str, float]) -> Row:
    ours, *peers = figures.values()
    return {"measure": measure} | figures | {"ratio": ours / min(peers) if min(peers) else None}


def _time(folder: Path, start: Start, prompt: list[int], options: Options) -> Iterator[Row]:
    def text(length: int) -> list[int]:
        return list(islice(cycle(prompt), length))

    # For each: its name, the workers' call, llama-bench's options, and the tokens in its run.
    tests = [(f"prompt of {_PROMPT}", ("prompt_seconds", text(_PROMPT)), f"-p {_PROMPT} -n 0", 1)]
    tests += [
        (f"token after {n}", ("token_seconds", n), f"-p 0 -n {TIMED_TOKENS} -d {n}", TIMED_TOKENS)
        for n in _DEPTHS
    ]
    gguf = folder.parent / _GGUF[folder.name]
    settings = _FLASH_ATTENTION if gguf.is_file() and shutil.which("llama-bench") else {}
    with ExitStack() as stack:
        workers = {x.name: stack.enter_context(start(x)) for x in (Tilewright, GenAi)}
        for worker in workers.values():
            for depth in _DEPTHS:
                worker.call("hold", text(depth))
        for measure, call, arguments, tokens in tests:
            bench = partial(LlamaBench, gguf, options.threads, options.rounds)
            benches = {
                name: stack.enter_context(bench([*arguments.split(), "-fa", setting]))
                for name, setting in settings.items()
            }
            turns = {name: partial(x.call, *call) for name, x in workers.items()}
            times = _in_turn(turns | {name: x.round for name, x in benches.items()}, options.rounds)
            times |= {name: [t / tokens for t in x.seconds()] for name, x in benches.items()}
            timings = {name: Timing(tuple(seconds)) for name, seconds in times.items()}
            yield _beside_peers(f"{measure}, ms", {name: x.ms for name, x in timings.items()}) | {
                "spread": max(x.spread for x in timings.values()),
                "rounds": [{"engine": name, "seconds": x} for name, x in times.items()],
            }
        peaks = {name: worker.call("megabytes", "VmHWM") for name, worker in workers.items()}
        yield _beside_peers("peak MB in these", peaks)


def _in_turn(turns: dict[str, Callable[[], float | None]], rounds: int) -> dict[str, list]:
    """Each round starts with the next engine, so drift favours none."""
    times: dict[str, list] = {name: [] for name in turns}
    for round_ in range(rounds):
        for name in islice(cycle(turns), round_, round_ + len(turns)):
            times[name].append(turns[name]())
    return times


def _answers(folder: Path, start: Start, prompt: list[int], options: Options) -> Iterator[Row]:
    if not (unquantized := folder.with_name("fp32")).is_dir():
        return
    with Worker(Reference, unquantized, options.threads) as reference:
        want, logits = reference.call("greedy", prompt, options.tokens)
    if folder == unquantized:
        with start(Tilewright) as ours:
            got = ours.call("greedy", prompt, options.tokens)
        same = next((n for n, (a, b) in enumerate(zip(got, want)) if a != b), len(want))
        measure = f"greedy tokens of {len(want)} as ONNX Runtime's"
        yield {"measure": measure, "tilewright": same, "got": got, "want": want}
        return
    distances = {}
    for engine in (Tilewright, GenAi):
        with start(engine) as worker:
            distances[engine.name] = 100 * error([worker.call("logits", prompt, want)], [logits])
    yield _beside_peers("logits' distance from float32, %", distances)


def _memory(folder: Path, start: Start, prompt: list[int], options: Options) -> Iterator[Row]:
    with start(Tilewright) as ours, start(GenAi) as peer:
        ours.call("converse", _QUESTION, TIMED_TOKENS)
        peer.call("converse", _QUESTION, TIMED_TOKENS, prompt)
        pairs = zip((Tilewright, GenAi), (ours, peer))
        peaks = {engine.name: worker.call("megabytes", "VmHWM") for engine, worker in pairs}
        yield _beside_peers("peak MB in one short chat", peaks)
        resident = []
        for number in range(_CONVERSATIONS):
            ours.call("converse", f"What is {number ** (number % 5)}?", _ANSWER_TOKENS)
            resident.append(ours.call("megabytes", "VmRSS"))
    early, late = (
        statistics.mean(x) for x in (resident[:_SETTLED_AFTER], resident[-_SETTLED_AFTER:])
    )
    measure = f"MB gained over {_CONVERSATIONS} conversations"
    yield {"measure": measure, "tilewright": late - early, "resident": resident}


_PARTS = {"time": _time, "answers": _answers, "memory": _memory}
