import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import tilewright as tw
from tests.cli.conftest import FEEDS, MODEL, Command
from tests.conftest import require_module, require_tool
from tests.models import assert_close, reference
from tests.runtime.rpc.processes import FAR_SIDE, ROOT, Traces, listening
from tilewright.cli.remote import target_on
from tilewright.runtime.host import features
from tilewright.runtime.rpc import transport

SERVE = [sys.executable, "-c", "from tilewright.cli.main import main; main()", "serve", "--port=0"]


@contextmanager
def serving(*options: str):
    """`tilewright serve` with three threads, by which its work can be told from the client's."""
    require_module("grpc")
    environment = os.environ | {"TILEWRIGHT_NUM_THREADS": "3", "TILEWRIGHT_RPC_TOKEN": ""}
    with subprocess.Popen(
        [*SERVE, *options], cwd=ROOT, env=environment, stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            port = re.fullmatch(r"serving on 127.0.0.1:(\d+)\n", process.stdout.readline())[1]
            token = re.fullmatch(r"TILEWRIGHT_RPC_TOKEN=(\w+)\n", process.stdout.readline())[1]
            yield process, int(port), token
        finally:
            process.kill()


@pytest.fixture(scope="module")
def remote():
    with serving() as (_, port, token):
        yield f"--remote 127.0.0.1:{port} --token {token}"


@pytest.fixture(autouse=True)
def nothing_runs_here(monkeypatch):
    """As if this machine were of another kind than the server."""
    monkeypatch.setattr(features, "host_architecture", lambda: "another")
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "1")


@pytest.mark.parametrize("file", ["model.onnx", "model.so"])
def test_run(tilewright: Command, remote: str, file: str) -> None:
    if file.endswith(".so"):
        require_tool("cc")
        tilewright(f"compile model.onnx -o {file}")
    report = json.loads(tilewright(f"run {file} -i x.npy -o y.npz --json {remote}"))
    assert ("-num-cores=3" in report["target"]) == (file == "model.onnx")
    with np.load("y.npz") as outputs:
        assert_close([outputs["y"]], reference(MODEL, FEEDS))


def test_bench(tilewright: Command, remote: str) -> None:
    printed = tilewright(f"bench model.onnx --seconds 0 {remote}")
    assert re.search(r"latency [\d.]+ ms \(median of 3 runs.*threads 3", printed)


@pytest.mark.parametrize("more", ["--no-roofline", pytest.param("", marks=pytest.mark.slow)])
def test_profile(tilewright: Command, remote: str, more: str) -> None:
    line = f"profile model.onnx -i x.npy --seconds 0 --html page.html --json {more} {remote}"
    report = json.loads(tilewright(line))
    assert report["threads"] == 3
    assert report["total"]["operations"] >= 2 * 3 * 6 * 5
    assert bool(report["roofline"]) == (not more)
    assert "Assembly" in Path("page.html").read_text()


@pytest.mark.cuda
@pytest.mark.slow
def test_the_servers_gpu(tilewright: Command, monkeypatch) -> None:
    require_module("grpc")
    with listening() as server:
        monkeypatch.setenv("TILEWRIGHT_RPC_TOKEN", server.token)
        line = f"bench model.onnx --seconds 0 --target cuda --json --remote 127.0.0.1:{server.port}"
        report = json.loads(tilewright(line))
    assert report["target"].startswith("cuda -arch=sm_")
    assert ("seconds" in report) != report["simulated"]


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("cpu", "cpu there"),
        ("llvm -jit=mcjit", "llvm there -jit=mcjit"),
        ("llvm -mcpu=x86-64", "llvm -mcpu=x86-64"),
        ("cuda -arch=sm_80", "cuda -arch=sm_80"),
        ("opencl", "opencl"),
    ],
)
def test_a_target_that_names_no_machine_is_the_servers(given: str, meant: str) -> None:
    assert target_on(SimpleNamespace(target_for="{} there".format), given) == meant
    assert target_on(None, given) == given


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("run model.onnx --remote board", "write HOST:PORT"),
        ("run model.onnx --remote ::1:9090", "write HOST:PORT"),
        ("run model.onnx --remote [::1]:9090", "takes the server's token"),
        ("run model.onnx --token secret", "need --remote"),
        ("run model.onnx --remote 192.0.2.1:9090 --token secret", "without TLS"),
        ("serve --host 0.0.0.0", "without TLS"),
        ("serve --certificate x.crt", "needs both"),
    ],
)
def test_mistakes(tilewright: Command, monkeypatch, line: str, message: str) -> None:
    monkeypatch.delenv("TILEWRIGHT_RPC_TOKEN", raising=False)
    monkeypatch.setattr(transport, "import_grpc", mock.Mock(side_effect=AssertionError))
    assert message in tilewright(line, status=1)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGTERM, 0), pytest.param(signal.SIGINT, 130, marks=pytest.mark.slow)],
)
def test_a_signal_stops_the_server_and_its_workers(number: int, status: int) -> None:
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # Or it may be ignored.
    with serving("--import", FAR_SIDE, "--max-upload-mb=0.0001") as (process, port, token):
        signal.signal(signal.SIGINT, handler)
        with tw.rpc.connect("127.0.0.1", port, token) as session:
            traces = Traces.of(session)
            with pytest.raises(tw.Error, match="limit of 100"):
                session.upload(bytes(100), "more")
            process.send_signal(number)
            assert process.wait(60) == status
    traces.assert_gone()
