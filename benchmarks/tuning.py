"""What tuning gains, timed apart from the tuner's own measurements."""

from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.engines import Engine, Run, import_tilewright
from benchmarks.measure import Options, compare, side_by_side
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Worker
from benchmarks.zoo import Model, Shapes

Configs = dict[str, dict[str, Any]]


def _load(path: Path, threads: int, shapes: Shapes | None, log: Path | str) -> Run:
    return import_tilewright(threads).compile(path, tuning_log=log).run


def _started(model: Model, options: Options, log: Path | str) -> Worker:
    engine = Engine("tilewright", str(log), _load, (), options={"log": log})
    return start(engine, model.path, options.threads)


def _worst(space: Any, value: Any) -> Any:
    """Two steps, each to what the cost model thinks worst, within the same algorithm."""
    for _ in range(2 if value else 0):
        steps = (x for x in space.steps(value) if x and space.allows(x))
        value = max(steps, key=space.cost, default=value)
    return value


def _poor_tiles(model: Model) -> Configs:
    """The algorithm's own tiles come first, since they decide the sizes of its products."""
    from tilewright.passes.schedule.choices import ALGORITHM, encode
    from tilewright.target import parse_target
    from tilewright.tools.tuning.tasks import survey

    poor: Configs = {}
    for algorithm in (True, False):
        records = {key: [config] for key, config in poor.items()}
        found = survey(model.path, parse_target("llvm"), {}, 3, records)
        for key, decisions in found.choices.decisions.items():
            for name, x in decisions.items():
                if (name == ALGORITHM) == algorithm:
                    poor.setdefault(key, {})[name] = encode(_worst(x.space, x.value))
    return poor


def _write(path: Path, configs: Configs) -> Path:
    from tilewright.compiler import tuning_log
    from tilewright.target import parse_target

    machine = tuning_log.identity(parse_target("llvm"))
    tuning_log.append(
        path, [tuning_log.Record(k, machine, x, "kept", 1) for k, x in configs.items()]
    )
    return path


def _rows(model: Model, options: Options, poor: Configs) -> Iterator[Row]:
    tw = import_tilewright(options.threads)
    for workload in model.workloads:
        with TemporaryDirectory() as folder:
            log = Path(folder, "tuning.jsonl")
            result = tw.tune(model.path, log, options.budget, inputs=workload.feeds(), start=poor)
            kept = {x.key: x.choices for x in result.kernels if x.choices}
            row: Row = {"workload": workload.name, "trials": result.trials}
            row |= {"failed": result.failures, "kept": f"{len(kept)} of {len(result.kernels)}"}
            with _started(model, options, "") as default:
                if poor:
                    # A kernel that the search did not improve must not fall back on the default.
                    log = _write(Path(folder, "end.jsonl"), poor | kept)
                    with _started(model, options, _write(Path(folder, "poor.jsonl"), poor)) as bad:
                        before, usual = compare([bad, default], workload, options)
                    row["starting_ratio"] = before.ms / usual.ms
                with _started(model, options, log) as tuned:
                    row |= side_by_side({"tuned": tuned, "default": default}, workload, options)
            yield row | {"kernels": [asdict(x) for x in result.kernels]}


def tune(model: Model, options: Options) -> Iterator[Row]:
    """The model after --budget seconds of tuning, against the default schedules."""
    return _rows(model, options, {})


def tune_poor(model: Model, options: Options) -> Iterator[Row]:
    """The same, with the search started from the worst tiles near the default."""
    import_tilewright(options.threads)
    return _rows(model, options, _poor_tiles(model))
