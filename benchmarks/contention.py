"""Speed when the cores are shared: with other callers, and with other processes."""

import subprocess
import sys
from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np

from benchmarks.engines import ONNXRUNTIME, TILEWRIGHT
from benchmarks.measure import Options, in_turns
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Worker
from benchmarks.zoo import Model

# Callers, and processes that spin.
_CONDITIONS = ((1, 0), (4, 0), (1, 1), (1, 2))


@contextmanager
def _spinning(count: int) -> Generator[None]:
    with ExitStack() as stack:
        for _ in range(count):
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", "while 1: pass"]))
            stack.callback(process.kill)
        yield


def _times(workers: Sequence[Worker], callers: int, options: Options) -> Iterator[Row]:
    for rounds in in_turns(workers, options.rounds, "sample", options.seconds, callers):
        ms = np.concatenate(rounds) * 1e3
        yield {"calls": len(ms), "mean": float(ms.mean()), "p99": float(np.percentile(ms, 99))}


def contention(model: Model, options: Options) -> Iterator[Row]:
    """Each call's time against ONNX Runtime's, with four callers or beside spinning processes."""
    with ExitStack() as stack:
        engines = (TILEWRIGHT, ONNXRUNTIME)
        workers = [stack.enter_context(start(x, model.path, options.threads)) for x in engines]
        for workload in model.workloads:
            for worker in workers:
                worker.call("select", workload)
            for callers, spinners in _CONDITIONS:
                with _spinning(spinners):
                    ours, theirs = _times(workers, callers, options)
                yield {
                    "workload": workload.name,
                    "callers": callers,
                    "spinning": spinners,
                    "calls": min(ours["calls"], theirs["calls"]),
                    "tilewright_ms": ours["mean"],
                    "onnxruntime_ms": theirs["mean"],
                    "ratio": ours["mean"] / theirs["mean"],
                    "p99_ratio": ours["p99"] / theirs["p99"],
                }
