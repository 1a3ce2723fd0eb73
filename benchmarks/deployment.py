"""An exported library: its speed, how soon it is ready, and its memory."""

import platform
import statistics
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.engines import ONNXRUNTIME, TILEWRIGHT, Engine, Run, import_tilewright
from benchmarks.measure import Options, side_by_side
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Worker
from benchmarks.zoo import Model, Shapes, Workload

_FORMATS = (".so", ".tar")
_LEVELS = {"x86_64": "x86-64-v2,x86-64-v3,x86-64-v4", "aarch64": "generic,neoverse-n1,neoverse-v1"}


def _load_library(path: Path, threads: int, shapes: Shapes | None) -> Run:
    tw = import_tilewright(threads)
    lib = tw.load_module(path)
    lib["default"](tw.cpu())  # Ready to run means that an executor exists.
    return lib.run


EXPORTED = Engine("tilewright", "exported", _load_library, ("tilewright",))


class _Exporter:
    def __init__(self, model: Path, threads: int, target: str = "llvm") -> None:
        self._lib = import_tilewright(threads).compile(model, target)

    def export(self, path: Path) -> None:
        self._lib.export_library(path)

    def level(self) -> str:
        words = self._lib.target.split()
        return " ".join(x.partition("=")[2] for x in words if x.startswith(("-mcpu", "-mattr")))

    def weight_bytes(self) -> int:
        return sum(array.nbytes for array in self._lib.artifact.weights)

    def machine_options(self) -> str:
        """What the target `llvm` knows of this machine, and a named CPU does not."""
        from tilewright.target import parse_target

        native = parse_target("llvm")
        return f"-l2-cache-kb={native.l2_bytes >> 10}"


@contextmanager
def libraries(model: Model, options: Options) -> Iterator[list[Path]]:
    with TemporaryDirectory() as folder:
        paths = [Path(folder, model.name + suffix) for suffix in _FORMATS]
        with Worker(_Exporter, model.path, options.threads) as exporter:
            for path in paths:
                exporter.call("export", path)
        yield paths


def exported(model: Model, options: Options) -> Iterator[Row]:
    """The latency of each exported format against that of the model compiled in process."""
    with (
        libraries(model, options) as paths,
        start(TILEWRIGHT, model.path, options.threads) as compiled,
    ):
        for path in paths:
            with start(EXPORTED, path, options.threads) as loaded:
                for workload in model.workloads:
                    sides = {"exported": loaded, "in_process": compiled}
                    row = {"workload": workload.name, "format": path.suffix}
                    yield row | side_by_side(sides, workload, options)


def levels(model: Model, options: Options) -> Iterator[Row]:
    """The size and latency of a library for several CPU levels against those of a native one."""
    with TemporaryDirectory() as folder:
        single, several = Path(folder, "native.so"), Path(folder, "levels.so")
        with Worker(_Exporter, model.path, options.threads) as exporter:
            exporter.call("export", single)
            settings = {"default": "", "this machine": exporter.call("machine_options")}
        for sized_for, more in settings.items():
            target = f"llvm -mcpu={_LEVELS[platform.machine()]} {more}"
            with Worker(_Exporter, model.path, options.threads, target) as exporter:
                exporter.call("export", several)
                level, weights = exporter.call("level"), exporter.call("weight_bytes")
            sizes = {
                "levels_MB": several.stat().st_size / 1e6,
                "code_MB": (several.stat().st_size - weights) / 1e6,
                "native_MB": single.stat().st_size / 1e6,
                "size_ratio": weights / single.stat().st_size,
            }
            with (
                start(EXPORTED, several, options.threads) as ours,
                start(EXPORTED, single, options.threads) as native,
            ):
                for workload in model.workloads:
                    row = {"workload": workload.name, "level": level, "sized_for": sized_for}
                    sides = {"levels": ours, "native": native}
                    yield row | sizes | side_by_side(sides, workload, options)


def load(model: Model, options: Options) -> Iterator[Row]:
    """Load time and peak memory of a fresh process, against an ONNX Runtime session."""
    with libraries(model, options) as paths:
        files = [(ONNXRUNTIME, model.path), *((EXPORTED, path) for path in paths)]
        # The first round is dropped: it brings every file into the page cache.
        rounds = [
            [_load_and_run(engine, path, model.workloads, options) for engine, path in files]
            for _ in range(options.rounds + 1)
        ][1:]
    for (engine, path), samples in zip(files, zip(*rounds)):
        medians = {key: statistics.median(sample[key] for sample in samples) for key in samples[0]}
        yield {"engine": engine.name, "format": path.suffix} | medians


def _load_and_run(
    engine: Engine, path: Path, workloads: tuple[Workload, ...], options: Options
) -> Row:
    with start(engine, path, options.threads) as worker:
        # Mapped weights are paid for in the first run, so that is shown beside the load.
        begin = time.perf_counter()
        worker.call("select", workloads[0])
        first_run = time.perf_counter() - begin
        for workload in workloads:
            worker.call("select", workload)
        return {
            "load_ms": worker.call("load_seconds") * 1e3,
            "first_run_ms": first_run * 1e3,
            "peak_MB": worker.call("peak_megabytes"),
        }
