"""Runs ONNX's node tests in ONNX Runtime, and prints those that pass only without the provider.

python -m tests.ort.provider.node_suite [REGEX] [--every 10]
"""

import argparse
import json
import os
import re
import socket
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx.backend.test.loader import load_model_tests
from onnx.backend.test.runner import Runner

import tilewright as tw
from tests.models import make_model, node
from tilewright.ort.provider import library, worker
from tilewright.ort.provider.patch import NAME

# Starting a worker takes longer than its compile. So the provider starts this program instead,
# which passes its arguments and descriptors to a server that forks a worker.
CLIENT = """
import _socket as s, array, sys
(server := s.socket(s.AF_UNIX)).connect(sys.argv[1])
files = (s.SOL_SOCKET, s.SCM_RIGHTS, array.array("i", [3, 4, 5]))
server.sendmsg(["\\0".join(sys.argv[1:]).encode()], [files])
server.recv(1)
"""


def serve(listener: socket.socket, parent: int) -> None:
    tw.compile(make_model([node("Gemm", "x x", "y")], {"x": (2, 2)}))  # Imports the compiler.
    listener.settimeout(1)
    while os.getppid() == parent:
        try:
            client, _ = listener.accept()
        except TimeoutError:
            continue
        with client:
            if child := os.fork():
                os.waitpid(child, 0)
                continue
            words, files, _, _ = socket.recv_fds(client, 1 << 16, 3)
            for number, file in enumerate([os.dup2(x, 100 + x) for x in files], 3):
                os.dup2(file, number)
            sys.argv = words.decode().split("\0")
            worker.main()
            os._exit(0)


def start_server(folder: str) -> None:
    listener, parent = socket.socket(socket.AF_UNIX), os.getpid()
    listener.bind(address := f"{folder}/socket")
    listener.listen()
    if os.fork() == 0:
        serve(listener, parent)
        os._exit(0)
    library._WORKER = (sys.executable, "-IS", "-c", CLIENT, address)


def as_value(value):
    if isinstance(value, onnx.TensorProto):
        return onnx.numpy_helper.to_array(value)
    return np.asarray(value) if isinstance(value, np.generic) else value


def failure(case, providers) -> str | None:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        model = case.model.SerializeToString()
        session = onnxruntime.InferenceSession(model, options, providers, enable_fallback=0)
        for inputs, want in case.data_sets:
            feeds = {x.name: as_value(value) for x, value in zip(session.get_inputs(), inputs)}
            got = session.run(None, feeds)
            Runner.assert_similar_outputs([*map(as_value, want)], got, case.rtol, case.atol)
    except Exception as error:
        return str(error)[:500] or repr(error)
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--every", type=int, default=1)
    args = parser.parse_args()
    os.environ["TILEWRIGHT_CACHE_DIR"] = "off"
    warnings.simplefilter("ignore")
    cases = sorted(load_model_tests(kind="node"), key=lambda case: case.name)
    counts = Counter()
    with tempfile.TemporaryDirectory() as folder:
        start_server(folder)
        onnxruntime.set_default_logger_severity(4)
        onnxruntime.register_execution_provider_library(
            "Tilewright", str(library.provider_library())
        )
        for case in [x for x in cases if re.search(args.pattern, x.name)][:: args.every]:
            if failure(case, ["CPUExecutionProvider"]):
                counts["fail in ONNX Runtime alone"] += 1
                continue
            (report := Path(folder, "report")).write_text("")
            if problem := failure(case, [(NAME, {"report": report})]):
                print(f"lost {case.name}: {problem}", flush=True)
            plans = [json.loads(line) for line in report.read_text().splitlines()]
            for left in (x for plan in plans for x in plan["left"] if x["failed"]):
                print(f"left in {case.name}: {left['reason']}", flush=True)
            claimed = any(plan["claims"] for plan in plans)
            counts["lost" if problem else "pass with our code" if claimed else "pass without"] += 1
    print(", ".join(f"{count} {kind}" for kind, count in counts.items()))
    sys.exit(counts["lost"] > 0)


if __name__ == "__main__":
    main()
