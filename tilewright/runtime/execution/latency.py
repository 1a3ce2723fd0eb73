"""The times of whole runs, taken in the process that has the module."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.tensors.cuda.driver import open_gpu
from tilewright.runtime.tensors.device import Device


@dataclass(frozen=True)
class Latencies:
    seconds: tuple[float, ...]
    """Of each run, from arrays on the host to arrays on the host."""
    threads: int
    """0 on a GPU."""
    gpu: str = ""
    simulated: bool = False
    """The GPU is simulated, so the times mean nothing."""


def time_runs(run: Callable[[], object], device: Device, seconds: float) -> Latencies:
    """Run for about `seconds`, and at least once. Nothing warms up."""
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or not times:
        run()
        times.append(time.perf_counter() - start)
    if device.kind == "cpu":
        return Latencies(tuple(times), num_threads())
    gpu = open_gpu(device.index)
    return Latencies(tuple(times), 0, gpu.name, gpu.simulated)
