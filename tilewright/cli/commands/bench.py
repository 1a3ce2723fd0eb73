"""`tilewright bench`"""

import time
from collections.abc import Mapping

import tilewright as tw
from tilewright.cli import options
from tilewright.cli.feeds import choose_feeds
from tilewright.cli.models import open_model
from tilewright.cli.progress import measuring
from tilewright.cli.report import Report
from tilewright.dtypes import Array
from tilewright.runtime.cuda.driver import open_gpu
from tilewright.runtime.timing import BenchmarkResult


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
) -> None:
    """Measure a model's latency."""
    shapes, dims = options.parse_shapes(input_shape), options.parse_dims(dim)
    with Report(as_json) as report:
        lib = open_model(model, target, opt_level, shapes, report)
        feeds = choose_feeds(lib.inputs, inputs, shapes, dims, seed, report)
        lib.run(feeds)  # The first run grows the arena.
        if lib.device.kind == "cuda":
            gpu = open_gpu(lib.checked_device(None).index)
            report.add(gpu=gpu.name, simulated=gpu.simulated)
            setting = f"on {gpu} ({gpu.name}), with the copies to and from it"
            if gpu.simulated:
                report.say(
                    f"ran once on {gpu}, which is simulated: its times mean nothing, so none is "
                    "shown"
                )
                return
        else:
            report.add(threads=tw.num_threads())
            setting = f"threads {tw.num_threads()}"
        timing = _time(lib, feeds, seconds)
        names = ("median", "mean", "std", "min", "max")
        report.add(runs=len(timing.results), seconds={x: getattr(timing, x) for x in names})
        report.say(
            f"latency {timing.median * 1e3:.3f} ms (median of {len(timing.results)} runs, "
            f"min {timing.min * 1e3:.3f}, max {timing.max * 1e3:.3f}), {setting}"
        )


def _time(lib: tw.Module, feeds: Mapping[str, Array], seconds: float) -> BenchmarkResult:
    """Single runs until the time is up, and at least three."""
    times: list[float] = []
    with measuring("measuring") as show:
        first = time.perf_counter()
        while (start := time.perf_counter()) < first + seconds or len(times) < 3:
            lib.run(feeds)
            times.append(time.perf_counter() - start)
            show(start - first, seconds)
    return BenchmarkResult(tuple(times))
