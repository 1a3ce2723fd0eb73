"""One compile at many sizes: every length in turn."""

import time
from collections.abc import Iterator

from benchmarks.engines import ONNXRUNTIME, TILEWRIGHT
from benchmarks.measure import Options, error
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.zoo import Feeds, Model


def sweep(model: Model, options: Options) -> Iterator[Row]:
    """Every length up to --longest, twice: the worst error, and memory after each sweep."""
    first_input = next(iter(model.inputs.values()))
    names = [dim for dim in first_input if isinstance(dim, str) and dim]
    if not names:
        return
    workload = model.workloads[0]
    feeds = workload.feeds()
    row: Row = {"workload": workload.name, names[-1]: f"1 to {options.longest}", "error": 0.0}
    with (
        start(TILEWRIGHT, model.path, options.threads) as ours,
        start(ONNXRUNTIME, model.path, options.threads) as peer,
    ):
        for turn in ("first", "second"):
            seconds = 0.0
            for length in range(1, options.longest + 1):
                resized = _resize(model, feeds, names[-1], length)
                begin = time.perf_counter()
                got = ours.call("run", resized)
                seconds += time.perf_counter() - begin
                row["error"] = max(row["error"], error(got, peer.call("run", resized)))
            row |= {f"{turn}_sweep_s": seconds, f"{turn}_MB": ours.call("resident_megabytes")}
    yield row | {"growth_MB": row["second_MB"] - row["first_MB"]}


def _resize(model: Model, feeds: Feeds, dimension: str, length: int) -> Feeds:
    """Cut or repeat the feeds along one named dimension, which keeps token ids valid."""
    resized = dict(feeds)
    for name, shape in model.inputs.items():
        for axis, dim in enumerate(shape):
            if dim == dimension:
                resized[name] = resized[name].take(range(length), axis, mode="wrap")
    return resized
