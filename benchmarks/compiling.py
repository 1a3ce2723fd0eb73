"""What it costs to start: compile time, peak memory and the wait for a first result.

Each sample has a fresh process.
"""

import compileall
import importlib.util
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.engines import ONNXRUNTIME, OPENVINO, TILEWRIGHT, TVM, Engine
from benchmarks.measure import Options
from benchmarks.report import Row
from benchmarks.session import Session
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import Model


class _Sample(NamedTuple):
    load_s: float
    first_result_s: float
    peak_mb: float


class _Newcomer:
    """A process that loads a model and runs each workload once."""

    def use(self, engine: Engine, model: Model, threads: int) -> tuple[float, float, float]:
        session = Session(engine, model.path, threads, None)
        first, *others = model.workloads
        session.select(first)
        first_result_at = time.monotonic()  # All processes share this clock.
        for workload in others:
            session.select(workload)
        return session.load_seconds(), first_result_at, session.peak_megabytes()


def startup(model: Model, options: Options) -> Iterator[Row]:
    """Compile time, peak memory and time to a first result, from an empty and a warm cache."""
    _write_bytecode(options)
    samples, failures = defaultdict[str, list[_Sample]](list), {}
    for _ in range(options.rounds):
        with TemporaryDirectory() as folder:
            for name, engine in _engines(model, options, Path(folder)).items():
                try:
                    if name not in failures:
                        samples[name].append(_sample(engine, model, options))
                except Failure as failure:
                    failures[name] = f"{name}: {failure}"
    medians = {name: _Sample(*map(statistics.median, zip(*x))) for name, x in samples.items() if x}
    row = _columns(medians) | {"samples": [{"engine": k, "rounds": v} for k, v in samples.items()]}
    yield row | {"failure": "; ".join(failures.values())} if failures else row


def _engines(model: Model, options: Options, folder: Path) -> dict[str, Engine]:
    """In order: `cold` fills the cache that `warm` reads."""
    ours = replace(TILEWRIGHT, options={"cache": str(folder / "ours")})
    engines = {"cold": ours, "warm": ours, "onnxruntime": ONNXRUNTIME, "openvino": OPENVINO}
    if options.baseline:
        cache = {"cache": str(folder / "baseline")}
        engines["baseline"] = replace(TILEWRIGHT, checkout=options.baseline, options=cache)
    if options.all_settings and not model.is_dynamic:
        engines["apache-tvm"] = TVM
    return engines


def _columns(medians: dict[str, _Sample]) -> Row:
    cold, warm, baseline, peer = map(medians.get, ("cold", "warm", "baseline", "onnxruntime"))
    row: Row = {"cold_s": cold and cold.load_s}
    if baseline:
        row |= {"baseline_s": baseline.load_s, "ratio": cold and cold.load_s / baseline.load_s}
    peers = [name for name in ("openvino", "onnxruntime", "apache-tvm") if name in medians]
    row |= {f"{name}_s": medians[name].load_s for name in peers}
    return row | {
        "onnxruntime_MB": peer and peer.peak_mb,
        "cold_MB": cold and cold.peak_mb,
        "cold_limit_MB": peer and 1.25 * peer.peak_mb + 150,
        "warm_MB": warm and warm.peak_mb,
        "warm_limit_MB": peer and 1.1 * peer.peak_mb + 50,
        "warm_first_s": warm and warm.first_result_s,
        "onnxruntime_first_s": peer and peer.first_result_s,
    }


def _write_bytecode(options: Options) -> None:
    """As pip has for the peers. An editable install would compile its source at each import."""
    compileall.compile_dir(Path(importlib.util.find_spec("tilewright").origin).parent, quiet=2)
    if options.baseline:
        compileall.compile_dir(options.baseline / "tilewright", quiet=2)


def _sample(engine: Engine, model: Model, options: Options) -> _Sample:
    begin = time.monotonic()
    with Worker(_Newcomer) as worker:
        seconds, first_result_at, peak = worker.call("use", engine, model, options.threads)
    return _Sample(seconds, first_result_at - begin, peak)
