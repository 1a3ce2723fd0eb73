"""`tilewright bench`"""

import time
from collections.abc import Mapping

from tilewright.cli import options, remote
from tilewright.cli.feeds import choose_feeds
from tilewright.cli.models import load_on, open_model
from tilewright.cli.progress import measuring
from tilewright.cli.report import Report
from tilewright.dtypes import Array
from tilewright.runtime.functions import FunctionSet
from tilewright.runtime.latency import Latencies
from tilewright.runtime.timing import BenchmarkResult

_SLICE_SECONDS = 0.25


def command(
    model: options.ModelOrLibrary,
    inputs: options.Inputs = None,
    seconds: options.Seconds = 2.0,
    target: options.Target = None,
    opt_level: options.OptLevel = None,
    input_shape: options.InputShapes = None,
    dim: options.Dims = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
    address: remote.Address = None,
    token: remote.Token = None,
    certificate: remote.Certificate = None,
    insecure: remote.Insecure = False,
) -> None:
    """Measure a model's latency."""
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    with (
        Report(as_json) as report,
        remote.connected(address, token, certificate, insecure, report) as session,
    ):
        lib = load_on(session, open_model(model, target, opt_level, shapes, report, session), model)
        feeds = choose_feeds(lib.inputs, inputs, shapes, dims, seed, report)
        first: Latencies = lib["time_runs"](feeds, 0)  # It grows the arena.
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
        timing = _time(lib, feeds, seconds)
        names = ("median", "mean", "std", "min", "max")
        report.add(runs=len(timing.results), seconds={x: getattr(timing, x) for x in names})
        report.say(
            f"latency {timing.median * 1e3:.3f} ms (median of {len(timing.results)} runs, "
            f"min {timing.min * 1e3:.3f}, max {timing.max * 1e3:.3f}), {setting}"
        )


def _time(lib: FunctionSet, feeds: Mapping[str, Array], seconds: float) -> BenchmarkResult:
    """Single runs until the time is up, and at least three. The clock is where the module is."""
    times: list[float] = []
    with measuring("measuring") as show:
        start = time.perf_counter()
        while (spent := time.perf_counter() - start) < seconds or len(times) < 3:
            show(spent, seconds)
            times += lib["time_runs"](feeds, min(_SLICE_SECONDS, seconds - spent)).seconds
    return BenchmarkResult(tuple(times))
