"""Models far larger than the usual ones: in nodes, and in weights. Both are made here."""

import resource
import time
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnx import TensorProto, helper

from benchmarks.engines import import_tilewright, onnxruntime_session
from benchmarks.long_graphs import FEED_SHAPE, FORMS
from benchmarks.measure import Options, error
from benchmarks.report import Row
from benchmarks.session import status_megabytes
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import Array, Feeds

_WIDTH = 1024


def _cpu_seconds() -> float:
    """With that of the linker, which is a child process."""
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    return time.process_time() + children.ru_utime + children.ru_stime


class _Steps:
    """Each step returns its CPU time, the process's peak memory so far, and its result."""

    def __init__(self, threads: int) -> None:
        self._tw = import_tilewright(threads)

    def measure(self, step: str, *arguments: object) -> tuple[float, float, object]:
        start = _cpu_seconds()
        result = getattr(self, step)(*arguments)
        return _cpu_seconds() - start, status_megabytes("VmHWM"), result

    def compile(self, path: Path) -> None:
        self._lib = self._tw.compile(path)

    def export(self, path: Path) -> None:
        self._lib.export_library(path)

    def load(self, path: Path) -> None:
        self._lib = self._tw.load_module(path)

    def run(self, feeds: Feeds) -> list[Array]:
        return self._lib.run(feeds)


def _compile_long(form: str, count: int, folder: Path, options: Options) -> Row:
    for name, nodes in (("short", 20), ("long", count)):
        onnx.save(FORMS[form](nodes), folder / name)
    feeds = {"x": np.random.default_rng(0).standard_normal(FEED_SHAPE, np.float32)}
    with Worker(_Steps, options.threads) as worker:
        # Imports and whatever else is paid once would hide growth.
        _, before, _ = worker.call("measure", "compile", folder / "short")
        seconds, peak, _ = worker.call("measure", "compile", folder / "long")
        got = worker.call("run", feeds)
    want = onnxruntime_session(folder / "long", 1, None, "ORT_DISABLE_ALL").run(None, feeds)
    return {
        "CPU_s": seconds,
        "ms_a_node": 1e3 * seconds / count,
        "peak_MB": peak,
        "added_kB_a_node": 1e3 * (peak - before) / count,
        "error": error(got, want),
    }


def growth(options: Options) -> Iterator[Row]:
    """Compile time and memory for each node, in long graphs of four forms."""
    with TemporaryDirectory() as folder:
        for form in FORMS:
            for count in options.nodes:
                try:
                    figures = _compile_long(form, count, Path(folder), options)
                except Failure as failure:
                    figures = {"failure": str(failure)}
                yield {"form": form, "nodes": count} | figures


def _write_heavy(path: Path, gigabytes: float) -> tuple[Feeds, Array]:
    """An embedding table and residual layers of equal weight, and the answer in float64."""
    random, graph = np.random.default_rng(0), onnx.GraphProto(name="heavy")
    layers = max(1, round(gigabytes * 1e9 / (8 * _WIDTH**2)))
    ids = np.int64([0, 1, layers * _WIDTH // 2, layers * _WIDTH - 1])
    x = np.empty((len(ids), _WIDTH))
    with path.with_suffix(".data").open("wb") as file:

        def declare(name: str, rows: int) -> None:
            tensor = graph.initializer.add(name=name, dims=[rows, _WIDTH])
            tensor.data_type, tensor.data_location = TensorProto.FLOAT, TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=Path(file.name).name)
            tensor.external_data.add(key="offset", value=str(file.tell()))

        def write_square() -> Array:
            values = (random.random((_WIDTH, _WIDTH), np.float32) - 0.5) / 256
            values.tofile(file)
            return values

        declare("table", layers * _WIDTH)
        graph.node.append(helper.make_node("Gather", ["table", "ids"], ["x0"]))
        for part in range(layers):
            inside = ids // _WIDTH == part
            x[inside] = write_square()[ids[inside] % _WIDTH]
        for n in range(layers):
            declare(f"w{n}", _WIDTH)
            x += x @ write_square()
            graph.node.append(helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"y{n}"]))
            graph.node.append(helper.make_node("Add", [f"x{n}", f"y{n}"], [f"x{n + 1}"]))
    graph.input.append(helper.make_tensor_value_info("ids", TensorProto.INT64, ["n"]))
    graph.output.append(helper.make_tensor_value_info(f"x{layers}", TensorProto.FLOAT, None))
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)]), path)
    return {"ids": ids}, x


def heavy(options: Options) -> Iterator[Row]:
    """Compiles, exports, loads and runs a model with gigabytes of external data."""
    with TemporaryDirectory() as folder:
        path = Path(folder, "heavy.onnx")
        feeds, want = _write_heavy(path, options.gigabytes)
        libraries = [path.with_suffix(suffix) for suffix in (".so", ".tar")]
        processes = [
            [("compile", path), ("run", feeds), *(("export", x) for x in libraries)],
            *([("load", library), ("run", feeds)] for library in libraries),
        ]
        for steps in processes:
            with Worker(_Steps, options.threads) as worker:
                for step, argument in steps:
                    seconds, peak, got = worker.call("measure", step, argument)
                    row = {"step": step, "CPU_s": seconds, "peak_MB": peak}
                    if step == "run":
                        yield row | {"error": error(got, [want])}
                    else:
                        file = path.with_suffix(".data") if step == "compile" else argument
                        yield row | {"file": file.name, "file_MB": file.stat().st_size / 1e6}
