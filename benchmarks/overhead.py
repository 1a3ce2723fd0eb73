"""The cost of one call, on a model that does next to nothing."""

from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.engines import (
    ONNXRUNTIME,
    TILEWRIGHT,
    Engine,
    Run,
    import_tilewright,
    onnxruntime_session,
)
from benchmarks.measure import Options, compare, error
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.zoo import Feeds, Shapes, Workload

_SIZE = 16


def _feeds() -> Feeds:
    return {"a": np.arange(_SIZE, dtype=np.float32), "b": np.ones(_SIZE, np.float32)}


def _bind_tilewright(path: Path, threads: int, shapes: Shapes | None) -> Run:
    tw = import_tilewright(threads)
    graph = tw.GraphModule(tw.compile(path)["default"](tw.cpu()))
    outputs = [np.zeros(_SIZE, np.float32)]
    for name, array in _feeds().items():
        graph.set_input_zero_copy(name, tw.from_dlpack(array))
    graph.set_output_zero_copy(0, tw.from_dlpack(outputs[0]))
    return lambda _: graph.run() or outputs


def _bind_onnxruntime(path: Path, threads: int, shapes: Shapes | None) -> Run:
    session = onnxruntime_session(path, threads, shapes)
    binding = session.io_binding()
    outputs = [np.zeros(_SIZE, np.float32)]
    for name, array in _feeds().items():
        binding.bind_cpu_input(name, array)
    binding.bind_output("sum", "cpu", 0, np.float32, [_SIZE], outputs[0].ctypes.data)
    return lambda _: session.run_with_iobinding(binding) or outputs


_ENGINES = (
    Engine("tilewright", "zero copy", _bind_tilewright, ()),
    TILEWRIGHT,
    Engine("onnxruntime", "zero copy", _bind_onnxruntime, ()),
    ONNXRUNTIME,
)


def overhead(options: Options) -> Iterator[Row]:
    """One run of a tiny add, on bound buffers and through the plain call."""
    feeds = _feeds()
    with TemporaryDirectory() as folder, ExitStack() as stack:
        model, workload = Path(folder, "model.onnx"), Workload(Path(folder, "tiny.npz"))
        _write_add(model)
        np.savez(workload.path, **feeds)
        workers = [stack.enter_context(start(e, model, options.threads)) for e in _ENGINES]
        for engine, worker, timing in zip(_ENGINES, workers, compare(workers, workload, options)):
            yield {
                "engine": engine.name,
                "call": engine.setting,
                "microseconds": timing.ms * 1e3,
                "spread": timing.spread,
                "error": error(worker.call("outputs"), [feeds["a"] + feeds["b"]]),
            }


def _write_add(path: Path) -> None:
    import onnx.parser

    vector = f"float[{_SIZE}]"
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        add ({vector} a, {vector} b) => ({vector} sum) {{ sum = Add(a, b) }}"""
    onnx.save(onnx.parser.parse_model(text), path)
