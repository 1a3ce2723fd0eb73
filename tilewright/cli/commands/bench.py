"""`tilewright bench`"""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.feeds import InputOptions
from tilewright.cli.models import load_on, open_model
from tilewright.cli.remote import ServerOptions, target_on
from tilewright.cli.report import Report
from tilewright.compiler.tuning_log import named, to_apply
from tilewright.dtypes import Array
from tilewright.progress import measuring
from tilewright.runtime.execution.functions import FunctionSet
from tilewright.runtime.execution.timing import BenchmarkResult, Latencies
from tilewright.runtime.files.paths import is_library
from tilewright.target import parse_target

_SLICE_SECONDS = 0.25


def command(
    model: options.ModelOrLibrary,
    compiling: options.CompileOptions,
    inputs: InputOptions,
    server: ServerOptions,
    seconds: options.Seconds = 2.0,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also time the model without the tuning log.")
    ] = False,
    as_json: options.Json = False,
) -> None:
    """Measure a model's latency."""
    logged = not is_library(model) and named(compiling.tuning_log) is not None
    if compare and not logged:
        raise tw.Error("--compare needs a model to compile, and --tuning-log FILE")
    with Report(as_json) as report, server.connected(report) as session:
        if logged:
            opened, covered = _open_tuned(model, compiling, report, session)
            label = "Tuned" if covered else "Baseline"
        else:  # A library does not say how it was scheduled.
            opened = open_model(model, compiling, report, session)
            label = "Library" if is_library(model) else "Baseline"
        report.add(label=label)
        libs = {label: (lib := load_on(session, opened, model))}
        if compare and label == "Tuned":
            untuned = open_model(model, replace(compiling, tuning_log=""), Report(True), session)
            libs["Baseline"] = load_on(session, untuned, model)
        feeds = inputs.feeds(lib.inputs, compiling.shapes, report)
        first: Latencies = lib["time_runs"](feeds, 0)  # A warm-up, which allocates the arena.
        if first.gpu:
            report.add(gpu=first.gpu, simulated=first.simulated)
            setting = f"on {lib.device} ({first.gpu}), with the copies to and from it"
            if first.simulated:
                report.say(
                    f"ran once on {lib.device}, which is simulated: its times mean nothing, so "
                    "none is shown"
                )
                return
        else:
            report.add(threads=first.threads)
            setting = f"threads {first.threads}"
        _show(dict(zip(libs, _time(list(libs.values()), feeds, seconds))), setting, report)


def _show(timings: Mapping[str, BenchmarkResult], setting: str, report: Report) -> None:
    """Reports the first timing. With `--compare`, the second is that of the untuned model."""
    timing, *others = timings.values()
    report.add(runs=len(timing.results), seconds=_figures(timing))
    report.say(
        f"latency {timing.median * 1e3:.3f} ms (median of {len(timing.results)} runs, "
        f"min {timing.min * 1e3:.3f}, max {timing.max * 1e3:.3f}), {setting}"
    )
    for name, x in timings.items():
        report.say(
            f"{name + ':':9} mean {x.mean * 1e3:.3f} ms, median {x.median * 1e3:.3f} ms, "
            f"standard deviation {x.std * 1e3:.3f} ms"
        )
    for baseline in others:
        ratio = timing.median / baseline.median
        report.add(baseline_seconds=_figures(baseline), ratio=ratio)
        report.say(f"the tuned model takes {ratio:.3f} of the baseline's time")


def _open_tuned(
    model: Path, compiling: options.CompileOptions, report: Report, session: tw.rpc.Session | None
) -> tuple[tw.Module, int]:
    """Compiles with the log, and counts the kernels that it covers, which the cache cannot do."""
    from tilewright.compiler.driver import applying

    log, machine = compiling.tuning_log, parse_target(target_on(session, compiling.target))
    with applying(to_apply(log, machine)) as choices:  # Giving a pipeline bypasses the cache.
        lib = open_model(model, replace(compiling, tuning_log=""), report, session, pipeline=copy)
    covered, tunable = len(choices.applied), len(choices.decisions)
    report.add(tuning_log=str(named(log)), covered_kernels=covered, tunable_kernels=tunable)
    report.say(f"{named(log)} covers {covered} of the {tunable} kernels that can be tuned")
    return lib, covered


def _figures(timing: BenchmarkResult) -> dict[str, float]:
    return {x: getattr(timing, x) for x in ("median", "mean", "std", "min", "max")}


def _time(
    libs: Sequence[FunctionSet], feeds: Mapping[str, Array], seconds: float
) -> list[BenchmarkResult]:
    """Times single runs of each module for `seconds`, and at least three runs.

    The modules alternate. A remote module is timed on its server, so the network does not count.
    """
    times: list[list[float]] = [[] for _ in libs]
    with measuring("measuring") as show:
        start = time.perf_counter()
        while (spent := (time.perf_counter() - start) / len(libs)) < seconds or min(
            map(len, times)
        ) < 3:
            show(spent, seconds)
            for lib, own in zip(libs, times):
                if libs[1:]:
                    lib["time_runs"](feeds, 0)  # Refills the caches, which the other module used.
                own += lib["time_runs"](feeds, min(_SLICE_SECONDS, seconds - spent)).seconds
    return [BenchmarkResult(tuple(own)) for own in times]
