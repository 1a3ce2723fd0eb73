"""What compiling costs. Each compile has a fresh process."""

import compileall
import importlib.util
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.engines import TILEWRIGHT, TVM, Engine
from benchmarks.measure import Options
from benchmarks.report import Row
from benchmarks.session import start
from benchmarks.worker import Failure
from benchmarks.zoo import Model


def cold(model: Model, options: Options) -> Iterator[Row]:
    """Cold compile time and peak memory; for static models, against apache-tvm untuned."""
    ours, theirs, failure = [], [], None
    _write_bytecode()
    # Both compilers read the model with onnx, so neither is charged for importing that package.
    tilewright = replace(TILEWRIGHT, imports=(*TILEWRIGHT.imports, "onnx"))
    for _ in range(options.rounds):
        ours.append(_compile(tilewright, model, options))
        if not model.is_dynamic and not failure:
            try:
                theirs.append(_compile(TVM, model, options)[0])
            except Failure as error:
                failure = f"apache-tvm: {error}"
    seconds = statistics.median(time for time, _ in ours)
    peer = statistics.median(theirs) if theirs else None
    row = {
        "tilewright_s": seconds,
        "apache-tvm_s": peer,
        "ratio": peer and seconds / peer,
        "peak_MB": max(peak for _, peak in ours),
        "weights_MB": model.megabytes,
    }
    yield row | {"failure": failure} if failure else row


def cache(model: Model, options: Options) -> Iterator[Row]:
    """`tw.compile` from a warm cache against a compile with the cache off."""
    with TemporaryDirectory() as folder:
        cached = replace(TILEWRIGHT, options={"cache": folder})
        filling, _ = _compile(cached, model, options)
        rounds = [
            [_compile(engine, model, options)[0] for engine in (TILEWRIGHT, cached)]
            for _ in range(options.rounds)
        ]
    off, warm = map(statistics.median, zip(*rounds))
    yield {"cold_s": off, "filling_s": filling, "warm_s": warm, "ratio": warm / off}


def _write_bytecode() -> None:
    """As pip has for the peers. An editable install would compile its source at each import."""
    spec = importlib.util.find_spec("tilewright")
    compileall.compile_dir(Path(spec.origin).parent, quiet=2)


def _compile(engine: Engine, model: Model, options: Options) -> tuple[float, float]:
    with start(engine, model.path, options.threads) as worker:
        return worker.call("load_seconds"), worker.call("peak_megabytes")
