"""Speed: against the peers, on more threads, and with dimensions left open."""

import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace

from benchmarks.engines import IN_BFLOAT16, MORE_PEERS, ONNXRUNTIME, PEERS, TILEWRIGHT, Engine
from benchmarks.measure import Options, alternate, compare, error, side_by_side
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import Model, Workload

_FAMILIES = ("tilewright", "onnxruntime", "openvino")


def latency(model: Model, options: Options) -> Iterator[Row]:
    """Latency against the faster peer, with error, cold compile time and peak memory."""
    engines = [TILEWRIGHT, *PEERS, *(MORE_PEERS if options.all_settings else ())]
    per_workload = [engine for engine in engines if engine.static and model.is_dynamic]
    with ExitStack() as for_model:
        once = [engine for engine in engines if engine not in per_workload]
        shared = _start_all(for_model, once, model, None, options)
        for workload in model.workloads:
            with ExitStack() as for_workload:
                own = _start_all(for_workload, per_workload, model, workload, options)
                yield {"workload": workload.name} | _race(shared + own, workload, options)


def _start_all(
    stack: ExitStack,
    engines: Sequence[Engine],
    model: Model,
    workload: Workload | None,
    options: Options,
) -> list[tuple[Engine, Worker | Failure]]:
    started: list[tuple[Engine, Worker | Failure]] = []
    shapes = workload.shapes() if workload else None
    for engine in engines:
        try:
            worker = stack.enter_context(start(engine, model.path, options.threads, shapes))
            started.append((engine, worker))
        except Failure as failure:
            started.append((engine, failure))
    return started


def _race(
    started: Sequence[tuple[Engine, Worker | Failure]], workload: Workload, options: Options
) -> Row:
    engines, workers, failures = [], [], []
    for engine, worker in started:
        try:
            if isinstance(worker, Failure):
                raise worker
            worker.call("select", workload)
        except Failure as failure:
            failures.append(f"{engine.name} ({engine.setting}): {failure}")
        else:
            engines.append(engine)
            workers.append(worker)

    timings = alternate(workers, options)
    # Read before the outputs are fetched, since sending them takes memory too.
    peaks = [worker.call("peak_megabytes") for worker in workers]
    want = workers[engines.index(ONNXRUNTIME)].call("outputs") if ONNXRUNTIME in engines else None
    results = [
        {
            "engine": engine.name,
            "setting": engine.setting,
            "ms": timing.ms,
            "spread": timing.spread,
            "round_seconds": timing.rounds,
            "error": None if want is None else error(worker.call("outputs"), want),
            "load_s": worker.call("load_seconds"),
            "peak_MB": peak,
        }
        for engine, worker, timing, peak in zip(engines, workers, timings, peaks)
    ]
    row = _summarize(results) | {"engines": results}
    return row | {"failure": "; ".join(failures)} if failures else row


def _summarize(results: Sequence[Row]) -> Row:
    slowest_first = sorted(results, key=lambda result: -result["ms"])
    best = {result["engine"]: result for result in slowest_first}
    ours = best.get("tilewright", {})
    peers = [result["ms"] for name, result in best.items() if name != "tilewright"]
    return (
        {f"{name}_ms": best.get(name, {}).get("ms") for name in _FAMILIES}
        | {
            "ratio": ours["ms"] / min(peers) if ours and peers else None,
            "spread": max((result["spread"] for result in best.values()), default=None),
            "error": ours.get("error"),
            "compile_s": ours.get("load_s"),
        }
        | {f"{name}_MB": best.get(name, {}).get("peak_MB") for name in _FAMILIES}
    )


def geometric_mean(rows: Sequence[Row]) -> Row:
    ratios = [row["ratio"] for row in rows if row.get("ratio")]
    mean = statistics.geometric_mean(ratios) if ratios else None
    return {"model": f"geometric mean, {len(ratios)} of {len(rows)}", "ratio": mean}


def regression(model: Model, options: Options) -> Iterator[Row]:
    """Latency against that of the checkout in --baseline."""
    with (
        start(TILEWRIGHT, model.path, options.threads) as ours,
        start(replace(TILEWRIGHT, checkout=options.baseline), model.path, options.threads) as old,
    ):
        for workload in model.workloads:
            workers = {"tilewright": ours, "baseline": old}
            yield {"workload": workload.name, **side_by_side(workers, workload, options)}


def scaling(model: Model, options: Options) -> Iterator[Row]:
    """All threads against one. ONNX Runtime's gain shows what the machine allows."""
    with ExitStack() as stack:
        workers = [
            stack.enter_context(start(engine, model.path, threads))
            for engine in (TILEWRIGHT, ONNXRUNTIME)
            for threads in (1, options.threads)
        ]
        for workload in model.workloads:
            one, many, peer_one, peer_many = compare(workers, workload, options)
            yield {
                "workload": workload.name,
                "one_thread_ms": one.ms,
                "all_threads_ms": many.ms,
                "speedup": one.ms / many.ms,
                "spread": max(one.spread, many.spread),
                "onnxruntime_speedup": peer_one.ms / peer_many.ms,
            }


def quantized(model: Model, options: Options) -> Iterator[Row]:
    """How far a reduced model's outputs are from the original's, ours and ONNX Runtime's."""
    name = re.sub(r"-(int8|qdq|fp16|q4)$", "", model.name)
    original = model.path.parent.with_name(name) / model.path.name
    if original == model.path or not original.exists():
        return
    runs = [(ONNXRUNTIME, original), (TILEWRIGHT, model.path), (ONNXRUNTIME, model.path)]
    with ExitStack() as stack:
        workers = [stack.enter_context(start(*run, options.threads)) for run in runs]
        for workload in model.workloads:
            for worker in workers:
                worker.call("select", workload)
            want, *got = (worker.call("outputs") for worker in workers)
            ours, theirs = (error(outputs, want) for outputs in got)
            distances = {"tilewright_distance": ours, "onnxruntime_distance": theirs}
            yield {"workload": workload.name, **distances, "ratio": ours / theirs}


def bfloat16(model: Model, options: Options) -> Iterator[Row]:
    """Time and error in bfloat16, against OpenVINO's in bfloat16."""
    ours, peer = IN_BFLOAT16
    with (
        start(ONNXRUNTIME, model.path, options.threads) as exact,
        start(ours, model.path, options.threads) as first,
    ):
        for workload in model.workloads:
            exact.call("select", workload)
            want = exact.call("outputs")
            with start(peer, model.path, options.threads, workload.shapes()) as second:
                row = side_by_side({ours.name: first, peer.name: second}, workload, options)
                mine, its = (error(worker.call("outputs"), want) for worker in (first, second))
            errors = {"error": mine, "openvino_error": its, "error_ratio": its and mine / its}
            yield {"workload": workload.name, **row, **errors}


def dynamic(model: Model, options: Options) -> Iterator[Row]:
    """One compile with open dimensions against one specialized to each workload."""
    if not model.is_dynamic:
        return
    with start(TILEWRIGHT, model.path, options.threads) as general:
        for workload in model.workloads:
            with start(TILEWRIGHT, model.path, options.threads, workload.shapes()) as special:
                workers = {"dynamic": general, "specialized": special}
                yield {"workload": workload.name, **side_by_side(workers, workload, options)}
