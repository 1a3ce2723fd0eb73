"""What compiling costs. Each compile has a fresh process."""

import compileall
import importlib.util
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.engines import TILEWRIGHT, TVM, Engine
from benchmarks.measure import Options
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Failure
from benchmarks.zoo import Model


class _Sample(NamedTuple):
    seconds: float
    imports: float
    peak: float


def cold(model: Model, options: Options) -> Iterator[Row]:
    """Cold compile time and peak memory; for static models, against apache-tvm untuned."""
    ours, theirs, failure = [], [], None
    _write_bytecode()
    compiler = ("onnx", "tilewright.compiler.pipeline", "tilewright.backends.llvm.codegen")
    tilewright = replace(TILEWRIGHT, imports=compiler)
    for _ in range(options.rounds):
        ours.append(_compile(tilewright, model, options))
        if not model.is_dynamic and not failure:
            try:
                theirs.append(_compile(TVM, model, options))
            except Failure as error:
                failure = f"apache-tvm: {error}"
    seconds, whole = _medians(ours)
    peer, peer_whole = _medians(theirs) if theirs else (None, None)
    row = {
        "tilewright_s": seconds,
        "apache-tvm_s": peer,
        "ratio": peer and seconds / peer,
        "ratio_with_imports": peer_whole and whole / peer_whole,
        "peak_MB": max(sample.peak for sample in ours),
        "weights_MB": model.megabytes,
    }
    yield row | {"failure": failure} if failure else row


def cache(model: Model, options: Options) -> Iterator[Row]:
    """`tw.compile` from a warm cache against a compile with the cache off."""
    with TemporaryDirectory() as folder:
        cached = replace(TILEWRIGHT, options={"cache": folder})
        filling = _compile(cached, model, options).seconds
        rounds = [
            [_compile(engine, model, options).seconds for engine in (TILEWRIGHT, cached)]
            for _ in range(options.rounds)
        ]
    off, warm = map(statistics.median, zip(*rounds))
    yield {"cold_s": off, "filling_s": filling, "warm_s": warm, "ratio": warm / off}


def _write_bytecode() -> None:
    """As pip has for the peers. An editable install would compile its source at each import."""
    spec = importlib.util.find_spec("tilewright")
    compileall.compile_dir(Path(spec.origin).parent, quiet=2)


def _medians(samples: Sequence[_Sample]) -> tuple[float, float]:
    """The compile alone, and with the import of the compiler's Python modules."""
    return (
        statistics.median(x.seconds for x in samples),
        statistics.median(x.seconds + x.imports for x in samples),
    )


def _compile(engine: Engine, model: Model, options: Options) -> _Sample:
    with start(engine, model.path, options.threads) as worker:
        return _Sample(*map(worker.call, ("load_seconds", "import_seconds", "peak_megabytes")))
