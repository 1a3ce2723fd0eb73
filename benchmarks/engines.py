"""How each engine loads and runs a model, and the settings that its time is the best of.

Each function imports its own engine, so that a worker's memory holds no other.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.zoo import Array, Feeds, Model, Shapes

Run = Callable[[Feeds], Sequence[Array]]


@dataclass(frozen=True)
class Engine:
    name: str
    setting: str
    load: Callable[..., Run]
    """Called with a path, a thread count, the shapes to specialize to if any, and `options`."""
    imports: tuple[str, ...]
    """Imported before the clock starts."""
    static: bool = False
    """Whether it is specialized to the shapes of one workload."""
    options: dict[str, Any] = field(default_factory=dict)
    checkout: Path | None = None
    """A folder to import the engine from, in place of the installed one."""


def import_tilewright(threads: int, cache: str = "off") -> ModuleType:
    os.environ.update(TILEWRIGHT_NUM_THREADS=str(threads), TILEWRIGHT_CACHE_DIR=cache)
    os.environ.pop("TILEWRIGHT_TUNING_LOG", None)
    import tilewright

    return tilewright


def load_tilewright(
    path: Path, threads: int, shapes: Shapes | None, cache: str = "off", target: str = "llvm"
) -> Run:
    return import_tilewright(threads, cache).compile(path, target, input_shapes=shapes).run


def onnxruntime_session(
    path: Path,
    threads: int,
    shapes: Shapes | None,
    level: str = "ORT_ENABLE_ALL",
    pinned: bool = False,
    dynamic_blocks: bool = False,
    provider: str = "CPUExecutionProvider",
    whole: bool = False,
) -> Any:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 3
    options.graph_optimization_level = getattr(ort.GraphOptimizationLevel, level)
    if dynamic_blocks:
        options.add_session_config_entry("session.dynamic_block_base", "4")
    if whole:  # The provider must take every node.
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    first, *others = sorted(os.sched_getaffinity(0))[:threads]
    if pinned and others and len(others) == threads - 1:
        # It counts processors from 1, and leaves the calling thread to us.
        cores = ";".join(str(core + 1) for core in others)
        options.add_session_config_entry("session.intra_op_thread_affinities", cores)
        os.sched_setaffinity(0, [first])
    if shapes:
        for name, declared in Model(path, ()).inputs.items():
            for dim, size in zip(declared, shapes[name]):
                if isinstance(dim, str) and dim:
                    options.add_free_dimension_override_by_name(dim, size)
    return ort.InferenceSession(path, options, providers=[provider])


def load_onnxruntime(path: Path, threads: int, shapes: Shapes | None, **options: Any) -> Run:
    session = onnxruntime_session(path, threads, shapes, **options)
    names = [output.name for output in session.get_outputs()]
    return lambda feeds: session.run(names, feeds)


def load_provider(path: Path, threads: int, shapes: Shapes | None, whole: bool = True) -> Run:
    import onnxruntime

    library = import_tilewright(threads).ort.provider_library()
    onnxruntime.register_execution_provider_library("Tilewright", str(library))
    return load_onnxruntime(
        path, threads, shapes, provider="TilewrightExecutionProvider", whole=whole
    )


def load_openvino(path: Path, threads: int, shapes: Shapes | None, **config: str) -> Run:
    import openvino as ov

    core = ov.Core()
    model = core.read_model(path)
    if shapes:
        model.reshape({name: ov.PartialShape(list(shape)) for name, shape in shapes.items()})
    usual = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_NUM_THREADS": str(threads),
        # Left alone, it computes in bfloat16 wherever the CPU can.
        "INFERENCE_PRECISION_HINT": "f32",
    }
    request = core.compile_model(model, "CPU", usual | config).create_infer_request()
    return lambda feeds: request.infer(feeds, share_inputs=True, share_outputs=True).to_tuple()


def load_tvm(path: Path, threads: int, shapes: Shapes | None) -> Run:
    os.environ["TVM_NUM_THREADS"] = str(threads)
    import onnx
    import tvm
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(onnx.load(path), shapes)
    executable = tvm.compile(module, target="llvm")

    def run(feeds: Feeds) -> list[Array]:
        main = tvm.relax.VirtualMachine(executable, tvm.cpu())["main"]
        result = main(*map(tvm.runtime.tensor, feeds.values()))
        return [x.numpy() for x in (result if isinstance(result, Sequence) else [result])]

    return run


def _onnxruntime(setting: str, static: bool = False, **options: Any) -> Engine:
    return Engine("onnxruntime", setting, load_onnxruntime, ("onnxruntime",), static, options)


def _openvino(setting: str, static: bool = False, **config: str) -> Engine:
    return Engine("openvino", setting, load_openvino, ("openvino",), static, config)


TILEWRIGHT = Engine("tilewright", "default", load_tilewright, ("tilewright",))
PROVIDER = Engine("tilewright", "provider", load_provider, ("onnxruntime", "tilewright"))
ONNXRUNTIME = _onnxruntime("default")
OPENVINO = _openvino("default")
TVM = Engine("apache-tvm", "untuned", load_tvm, ("onnx", "tvm.relax.frontend.onnx"))

PEERS = (ONNXRUNTIME, _openvino("static", static=True))
"""The settings that every run tries. No other has beaten them by more than the noise."""

IN_BFLOAT16 = (
    replace(TILEWRIGHT, setting="bfloat16", options={"target": "llvm -precision=bfloat16"}),
    _openvino("static, bfloat16", static=True, INFERENCE_PRECISION_HINT="bf16"),
)

MORE_PEERS = (
    _onnxruntime("static", static=True),
    _onnxruntime("pinned", pinned=True),
    _onnxruntime("dynamic blocks", dynamic_blocks=True),
    _onnxruntime("no blocked layout", level="ORT_ENABLE_EXTENDED"),
    OPENVINO,
    _openvino("static, pinned", static=True, ENABLE_CPU_PINNING="YES"),
    _openvino("static, unpinned", static=True, ENABLE_CPU_PINNING="NO"),
    _openvino("static, no snippets", static=True, SNIPPETS_MODE="DISABLE"),
)
"""Those that `--all-settings` adds."""
