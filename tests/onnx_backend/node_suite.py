"""Runs ONNX's node tests through `tilewright.onnx_backend`, and prints those that do not pass.

It fails if a test ends otherwise than `known.py` says.

python -m tests.onnx_backend.node_suite [REGEX ...] [--jobs 2] [--device CUDA] [--opt-level 0]
"""

import argparse
import multiprocessing
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cache
from multiprocessing.connection import wait
from typing import NamedTuple

import onnx
from onnx import helper, numpy_helper
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tilewright as tw
from tests.onnx_backend.known import DISPUTED
from tilewright import dtypes, onnx_backend

_STANDARD_TYPES = {helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(x)) for x in dtypes.ALL}
# These expect the draws of NumPy's generator, or need an image library.
_LEFT_OUT = re.compile(r"test_(bernoulli|training_dropout|image_decoder)")


class Outcome(NamedTuple):
    name: str
    kind: str
    """passed, refused (a `tw.Error`), wrong, or crashed (another exception, or a dead process)."""
    message: str = ""

    @property
    def expected(self) -> str:
        return "wrong" if self.name in DISPUTED else "passed"


def _is_in_scope(case) -> bool:
    graph = case.model.graph
    return (
        all(x.type.tensor_type.elem_type in _STANDARD_TYPES for x in (*graph.input, *graph.output))
        and all(node.domain in ("", "ai.onnx", "ai.onnx.ml") for node in graph.node)
        and not _LEFT_OUT.match(case.name)
    )


@cache
def cases() -> dict:
    """The tests of the supported domains whose inputs and outputs are tensors of standard types."""
    with warnings.catch_warnings():  # Making their data overflows and divides by 0, on purpose.
        warnings.simplefilter("ignore")
        every = load_model_tests(kind="node")
    return {case.name: case for case in every if _is_in_scope(case)}


def _arrays(values: Sequence) -> list:
    return [numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else x for x in values]


def run_case(name: str, device: str = "CPU", **options) -> Outcome:
    """Judge one test by ONNX's own comparison, at the test's own tolerance."""
    case = cases()[name]
    try:
        prepared = onnx_backend.prepare(case.model, device, **options)
        results = [(_arrays(want), prepared.run(_arrays(feed))) for feed, want in case.data_sets]
    except tw.Error as error:
        return Outcome(name, "refused", str(error))
    except Exception:
        return Outcome(name, "crashed", traceback.format_exc(-3))
    try:
        for want, got in results:
            Runner.assert_similar_outputs(want, got, case.rtol, case.atol)
    except AssertionError as error:
        return Outcome(name, "wrong", str(error))
    return Outcome(name, "passed")


def _serve(pipe, device: str, options: dict) -> None:
    while name := pipe.recv():
        pipe.send(run_case(name, device, **options))


def run_apart(names: Sequence[str], jobs: int, device: str, **options) -> Iterator[Outcome]:
    """Run tests in forked workers, so that one which kills its process is only reported."""
    context, pending, busy = multiprocessing.get_context("fork"), list(reversed(names)), {}
    while pending or busy:
        while pending and len(busy) < jobs:
            pipe, theirs = context.Pipe()
            worker = context.Process(target=_serve, args=(theirs, device, options), daemon=True)
            worker.start()
            theirs.close()
            pipe.send(pending[-1])
            busy[pipe] = worker, pending.pop()
        for pipe in wait(list(busy)):
            worker, name = busy.pop(pipe)
            try:
                yield pipe.recv()
            except EOFError:
                worker.join()
                yield Outcome(name, "crashed", f"its process ended with status {worker.exitcode}")
                continue
            pipe.send(pending[-1] if pending else None)
            if pending:
                busy[pipe] = worker, pending.pop()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("patterns", nargs="*", metavar="REGEX", help="a part of a test's name")
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", choices=("CPU", "CUDA"), default="CPU")
    parser.add_argument("--opt-level", type=int, default=3)
    args = parser.parse_args()
    chosen = re.compile("|".join(args.patterns))
    if not (names := list(filter(chosen.search, cases()))):
        parser.error("no test has such a name")
    counts, surprises = Counter(), 0
    for outcome in run_apart(names, args.jobs, args.device, opt_level=args.opt_level):
        counts[outcome.kind] += 1
        if outcome.kind != outcome.expected:
            surprises += 1
            message = " ".join(outcome.message.split())[:600] or "take it out of known.py"
            print(f"{outcome.kind} {outcome.name}: {message}", flush=True)
        elif outcome.kind != "passed":
            print(f"{outcome.kind} {outcome.name}, as is known", flush=True)
    kinds = ("passed", "refused", "wrong", "crashed")
    print(f"{len(names)} tests: " + ", ".join(f"{counts[kind]} {kind}" for kind in kinds))
    sys.exit(surprises > 0)


if __name__ == "__main__":
    main()
