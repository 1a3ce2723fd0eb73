"""Speed on a real GPU, beside whichever of ONNX Runtime's CUDA provider and PyTorch can use it."""

import importlib.util
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cache
from pathlib import Path

from benchmarks.engines import ONNXRUNTIME, Engine, Run, import_tilewright
from benchmarks.measure import Options, alternate, error
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import Array, Feeds, Model, Shapes, Workload

TORCH_PROGRAM = "model.pt2"
"""PyTorch does not read ONNX, so it runs what `torch.export.save` left beside the model."""


def load_tilewright(path: Path, threads: int, shapes: Shapes | None) -> Run:
    return import_tilewright(threads).compile(path, target="cuda").run


def load_tilewright_graph(path: Path, threads: int, shapes: Shapes | None) -> Run:
    tw = import_tilewright(threads)
    graph = tw.CudaGraphModule(tw.compile(path, target="cuda")["cuda_graph_create"](tw.cuda()))
    count = graph.get_num_outputs()

    def run(feeds: Feeds) -> list[Array]:
        graph.run(**feeds)
        return [graph.get_output(index).numpy() for index in range(count)]

    return run


def load_onnxruntime(path: Path, threads: int, shapes: Shapes | None) -> Run:
    import onnxruntime as ort

    ort.preload_dlls()
    # TF32, its default, is not float32.
    session = ort.InferenceSession(path, providers=[("CUDAExecutionProvider", {"use_tf32": 0})])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("it fell back to the CPU")
    session.disable_fallback()
    return lambda feeds: session.run(None, feeds)


def load_pytorch(path: Path, threads: int, shapes: Shapes | None, device: str = "cuda") -> Run:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree as pytree

    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    program = move_to_device_pass(torch.export.load(path.with_name(TORCH_PROGRAM)), device)
    module, nesting = program.module(), program.call_spec.in_spec
    names = list(Model(path, ()).inputs)

    @torch.inference_mode()
    def run(feeds: Feeds) -> list[Array]:
        tensors = [torch.from_numpy(feeds[name]).to(device) for name in names]
        arguments, keywords = pytree.tree_unflatten(tensors, nesting)
        return [x.cpu().numpy() for x in pytree.tree_leaves(module(*arguments, **keywords))]

    return run


OURS = (
    Engine("tilewright", "launches", load_tilewright, ("tilewright",)),
    Engine("tilewright_graph", "CUDA graph", load_tilewright_graph, ("tilewright",)),
)
ONNXRUNTIME_CUDA = Engine("onnxruntime", "CUDA", load_onnxruntime, ("onnxruntime",))
PYTORCH = Engine("pytorch", "eager", load_pytorch, ("torch",))


class Probe:
    """Asks in a worker, so that this process holds no driver and no engine."""

    def device_name(self) -> str:
        from tilewright.runtime.cuda.driver import open_gpu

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
                found.append(PYTORCH)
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
    peers = [peer for peer in installed_peers() if has_program or peer != PYTORCH]
    with ExitStack() as stack:
        reference = stack.enter_context(start(ONNXRUNTIME, model.path, options.threads))
        workers: dict[str, Worker] = {}
        failures = [] if peers else ["no peer can run it on this GPU"]
        for engine in (*OURS, *peers):
            try:
                worker = start(engine, model.path, options.threads)
                workers[engine.name] = stack.enter_context(worker)
            except Failure as failure:
                failures.append(f"{engine.name}: {failure}")
        for workload in model.workloads:
            yield _race(workers, reference, workload, options, failures)


def _race(
    workers: dict[str, Worker],
    reference: Worker,
    workload: Workload,
    options: Options,
    failures: list[str],
) -> Row:
    want = reference.call("run", workload.feeds())
    ready, failures = {}, list(failures)
    for name, worker in workers.items():
        try:
            worker.call("select", workload)
            ready[name] = worker
        except Failure as failure:
            failures.append(f"{name}: {failure}")
    timings = dict(zip(ready, alternate(list(ready.values()), options)))
    ours = [engine.name for engine in OURS if engine.name in ready]
    best_peer = min((timings[name].ms for name in ready if name not in ours), default=None)
    row: Row = {"workload": workload.name} | {f"{name}_ms": t.ms for name, t in timings.items()}
    if ours:
        row["ratio"] = best_peer and min(timings[name].ms for name in ours) / best_peer
        row["spread"] = max(timing.spread for timing in timings.values())
        row["error"] = max(error(ready[name].call("outputs"), want) for name in ours)
    return row | {"failure": "; ".join(failures)} if failures else row
