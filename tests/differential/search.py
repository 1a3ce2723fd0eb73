"""Tries a range of seeds in a worker process, which a crash or a hang may take with it."""

import faulthandler
import multiprocessing
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from tests.differential.compare import mismatch
from tests.differential.generate import BATCH, Options, generate, joined
from tests.differential.graph import Graph
from tests.differential.shrink import listing, shrink

_CPU_SECONDS = 120


def _limited(function: Callable[..., Any], *arguments: Any) -> Any:
    faulthandler.disable()  # Its report would show only the call into generated code.
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)
    return function(*arguments)


class Worker:
    """Calls functions in another process, and starts a new one after each death."""

    def __init__(self) -> None:
        self._pool: ProcessPoolExecutor | None = None

    def __call__(self, function: Callable[..., Any], *arguments: Any) -> Any:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("fork"))
        try:
            return self._pool.submit(_limited, function, *arguments).result()
        except BrokenProcessPool:
            self.close()
            return f"{function.__name__} crashed, or ran for {_CPU_SECONDS} s"

    def close(self) -> None:
        if self._pool is not None:
            self._pool.shutdown()
        self._pool = None


@dataclass(frozen=True)
class Failure:
    seeds: Sequence[int]
    """One, unless the graphs fail only when they are joined."""
    problem: str
    graph: Graph | None

    def __str__(self) -> str:
        shrunk = listing(self.graph) if self.graph else ""
        return f"FAILED seeds {self.seeds[0]} {self.seeds[-1] + 1}\n{self.problem}\n{shrunk}\n"


def graph_of(seeds: Sequence[int], options: Options) -> Graph:
    return joined([generate(seed, options) for seed in seeds])


def check_seeds(seeds: Sequence[int], options: Options) -> str | None:
    return mismatch(graph_of(seeds, options))


def _failures(worker: Worker, seeds: Sequence[int], options: Options) -> list[Failure]:
    if not (problem := worker(check_seeds, seeds, options)):
        return []
    if len(seeds) > 1 and (found := [x for n in seeds for x in _failures(worker, [n], options)]):
        return found
    if isinstance(graph := worker(graph_of, seeds, options), str):
        return [Failure(seeds, graph, None)]
    graph = shrink(graph, lambda smaller: worker(mismatch, smaller))
    return [Failure(seeds, worker(mismatch, graph) or problem, graph)]


def search(seeds: range, options: Options) -> Iterator[Failure]:
    worker = Worker()
    try:
        for _, batch in groupby(seeds, lambda seed: seed // BATCH):
            yield from _failures(worker, list(batch), options)
    finally:
        worker.close()
