"""Speed on a real GPU, beside whichever of ONNX Runtime's CUDA provider and PyTorch can use it."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.engines import ONNXRUNTIME, Engine
from benchmarks.gpu_engines import ONNXRUNTIME_CUDA, OURS, PYTORCH, TORCH_PROGRAM, GpuRun
from benchmarks.measure import Options, alternate, error
from benchmarks.report import Row
from benchmarks.session import Session, start
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import Array, Model, Workload

PATIENCE_SECONDS = 200
"""An engine that compiles or hangs for longer is left out, and the others are still timed."""


class GpuSession(Session):
    def __init__(self, engine: Engine, path: Path, threads: int) -> None:
        super().__init__(engine, path, threads, None)
        assert isinstance(self._run, GpuRun)
        self._gpu = self._run

    def prepare(self, workload: Workload, copies: bool) -> list[Array]:
        """Choose what `sample` times, and warm it up. The outputs are those of such a run."""
        self._feeds = workload.feeds()
        launch = self._gpu.upload(self._feeds)
        self._run = self._gpu if copies else lambda _: launch()
        self.sample(0)  # torch.compile records its graph in the second run, and then replays it.
        return self.outputs() if copies else [self._gpu.download(x) for x in launch()]


class Probe:
    """Asks in a worker, so that this process holds no driver and no engine."""

    def device_name(self) -> str:
        from tilewright.runtime.tensors.cuda.driver import open_gpu

        return open_gpu(0).name

    def peers(self) -> list[Engine]:
        found = []
        if importlib.util.find_spec("onnxruntime"):
            import onnxruntime

            if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
                found.append(ONNXRUNTIME_CUDA)
        if importlib.util.find_spec("torch"):
            import torch

            if torch.cuda.is_available():
                found += PYTORCH
        return found


def real_device_name() -> str:
    with Worker(Probe) as probe:
        name: str = probe.call("device_name")
    if "simulated" in name:
        raise Failure(f"the device is {name!r}, and its time says nothing about a GPU's")
    return name


@cache
def installed_peers() -> list[Engine]:
    with Worker(Probe) as probe:
        return probe.call("peers")


def gpu(model: Model, options: Options) -> Iterator[Row]:
    """Latency on a real GPU, against ONNX Runtime's CUDA provider and PyTorch if they are there."""
    has_program = model.path.with_name(TORCH_PROGRAM).exists()
    peers = [peer for peer in installed_peers() if has_program or peer not in PYTORCH]
    with ExitStack() as stack:
        reference = stack.enter_context(start(ONNXRUNTIME, model.path, options.threads))
        workers: dict[str, Worker] = {}
        failures = [] if peers else ["no peer can run it on this GPU"]
        for engine in (*OURS, *peers):
            try:
                arguments = engine, model.path, options.threads
                worker = Worker(GpuSession, *arguments, patience=PATIENCE_SECONDS)
                workers[engine.name] = stack.enter_context(worker)
            except Failure as failure:
                failures.append(f"{engine.name}: {failure}")
        for workload in model.workloads:
            want = reference.call("run", workload.feeds())
            for copies in (True, False):
                yield _race(workers, want, workload, copies, options, failures)


def _race(
    workers: dict[str, Worker],
    want: list[Array],
    workload: Workload,
    copies: bool,
    options: Options,
    failures: list[str],
) -> Row:
    errors, failures = {}, list(failures)
    for name, worker in workers.items():
        try:
            errors[name] = error(worker.call("prepare", workload, copies), want)
        except Failure as failure:
            failures.append(f"{name}: {failure}")
    timings = dict(zip(errors, alternate([workers[name] for name in errors], options)))
    ours = [engine.name for engine in OURS if engine.name in errors]
    peers = [name for name in errors if name not in ours]
    best_peer = min((timings[name].ms for name in peers), default=None)
    row: Row = {"workload": workload.name, "copies": "yes" if copies else "no"}
    row |= {f"{name}_ms": timing.ms for name, timing in timings.items()}
    if ours:
        row["ratio"] = best_peer and min(timings[name].ms for name in ours) / best_peer
        row["spread"] = max(timing.spread for timing in timings.values())
        row["error"] = max(errors[name] for name in ours)
        row["compile_s"] = workers[ours[0]].call("load_seconds")
    if peers:
        row["peer_error"] = max(errors[name] for name in peers)
    return row | {"failure": "; ".join(failures)} if failures else row
