"""How each engine runs a model on a GPU. As in engines.py, each imports only its own library."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from benchmarks.engines import Engine, Run, import_tilewright
from benchmarks.zoo import Array, Feeds, Model, Shapes

TORCH_PROGRAM = "model.pt2"
"""PyTorch does not read ONNX, so it runs what `torch.export.save` left beside the model."""

Launch = Callable[[], Sequence[Any]]
"""Runs the model on inputs that are on the GPU, waits, and returns outputs that are there too."""


@dataclass(frozen=True)
class GpuRun:
    upload: Callable[[Feeds], Launch]
    download: Callable[[Any], Array] = lambda tensor: tensor.numpy()
    with_copies: Run | None = None
    """The engine's own call from NumPy to NumPy, if it has one."""

    def __call__(self, feeds: Feeds) -> Sequence[Array]:
        if self.with_copies:
            return self.with_copies(feeds)
        return [self.download(x) for x in self.upload(feeds)()]


def load_tilewright(path: Path, threads: int, shapes: Shapes | None) -> GpuRun:
    os.environ["TILEWRIGHT_CUDA_GRAPHS"] = "off"  # The next engine is the one with graphs.
    tw = import_tilewright(threads)
    lib, names = tw.compile(path, target="cuda"), list(Model(path, ()).inputs)
    main = tw.VirtualMachine(lib, tw.cuda())["main"]

    def upload(feeds: Feeds) -> Launch:
        tensors = [tw.tensor(feeds[name], tw.cuda()) for name in names]
        return lambda: main(*tensors)

    return GpuRun(upload, with_copies=lib.run)


def load_tilewright_graph(path: Path, threads: int, shapes: Shapes | None) -> GpuRun:
    tw = import_tilewright(threads)
    graph = tw.CudaGraphModule(tw.compile(path, target="cuda")["cuda_graph_create"](tw.cuda()))
    count = graph.get_num_outputs()

    def launch() -> list[Any]:
        graph.run()
        return [graph.get_output(index) for index in range(count)]

    def upload(feeds: Feeds) -> Launch:
        graph.set_input(**feeds)
        return launch

    return GpuRun(upload)


def load_onnxruntime(path: Path, threads: int, shapes: Shapes | None) -> GpuRun:
    import onnxruntime as ort

    ort.preload_dlls()
    # TF32, its default, is not float32.
    session = ort.InferenceSession(path, providers=[("CUDAExecutionProvider", {"use_tf32": 0})])
    if "CUDAExecutionProvider" not in session.get_providers():
        raise RuntimeError("it fell back to the CPU")
    session.disable_fallback()

    def upload(feeds: Feeds) -> Launch:
        binding = session.io_binding()
        for name, array in feeds.items():
            binding.bind_cpu_input(name, array)  # It is copied now, and not at each run.
        for output in session.get_outputs():
            binding.bind_output(output.name, "cuda")

        def launch() -> list[Any]:
            session.run_with_iobinding(binding)
            return binding.get_outputs()

        return launch

    return GpuRun(upload, with_copies=lambda feeds: session.run(None, feeds))


def load_pytorch(
    path: Path, threads: int, shapes: Shapes | None, mode: str = "eager", device: str = "cuda"
) -> GpuRun:
    import torch
    from torch.export.passes import move_to_device_pass
    from torch.utils import _pytree as pytree

    torch.set_grad_enabled(False)
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    program = move_to_device_pass(torch.export.load(path.with_name(TORCH_PROGRAM)), device)
    # The guards would refuse a length of 0 or 1, which the ONNX model takes, and cost time.
    module, nesting = program.module(check_guards=False), program.call_spec.in_spec
    module.validate_inputs = False
    if mode == "compile":
        module = torch.compile(module, mode="reduce-overhead", dynamic=False)
    names, wait = list(Model(path, ()).inputs), torch.get_device_module(device).synchronize

    def forward(tensors: list[Any]) -> list[Any]:
        arguments, keywords = pytree.tree_unflatten(tensors, nesting)
        return pytree.tree_leaves(module(*arguments, **keywords))

    @cache
    def prepare(*types: tuple[Any, Any]) -> tuple[list[Any], Launch]:
        """Input buffers of these shapes and element types, and the call that reads them."""
        buffers = [torch.zeros(shape, dtype=dtype, device=device) for shape, dtype in types]
        call = _captured(lambda: forward(buffers)) if mode == "graph" else lambda: forward(buffers)

        def launch() -> Sequence[Any]:
            outputs = call()
            wait()
            return outputs

        return buffers, launch

    def upload(feeds: Feeds) -> Launch:
        tensors = [torch.from_numpy(feeds[name]) for name in names]
        buffers, launch = prepare(*((x.shape, x.dtype) for x in tensors))
        for buffer, tensor in zip(buffers, tensors):
            buffer.copy_(tensor)
        return launch

    return GpuRun(upload, lambda tensor: tensor.cpu().numpy())


def _captured(call: Launch) -> Launch:
    import torch

    # Libraries choose algorithms and allocate in their first calls, which a capture does not allow.
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        for _ in range(3):
            call()
    with torch.cuda.graph(graph, stream=stream):
        outputs = call()

    def replay() -> Sequence[Any]:
        graph.replay()
        return outputs

    return replay


OURS = (
    Engine("tilewright", "launches", load_tilewright, ("tilewright",)),
    Engine("tilewright_graph", "CUDA graph", load_tilewright_graph, ("tilewright",)),
)
ONNXRUNTIME_CUDA = Engine("onnxruntime", "CUDA", load_onnxruntime, ("onnxruntime",))
PYTORCH = tuple(
    Engine(f"pytorch_{mode}", mode, load_pytorch, ("torch",), options={"mode": mode})
    for mode in ("eager", "graph", "compile")
)
