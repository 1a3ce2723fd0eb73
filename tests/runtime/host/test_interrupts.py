"""Each test that starts an endless loop does so in a child, which a time limit can end."""

import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, scalar

SIZE = 1 << 16  # Enough for the threads to share.
ENDLESS = 2**62

# A timer sends the signal, as a terminal would: from outside the thread that runs the model.
INTERRUPT = f"""
import os, signal, sys, threading
import numpy as np
import tilewright as tw

def send_soon(seconds=0.02, number=signal.SIGINT):
    threading.Timer(seconds, os.kill, (os.getpid(), number)).start()

def feed(turns):
    return dict(turns=np.array(turns), x=np.zeros({SIZE}, np.float32))

signal.signal(signal.SIGINT, signal.default_int_handler)
"""


def counting(*, kernels: bool = True) -> Graph:
    """Adds 1 to `x` at each turn, or without `kernels` passes it on."""
    g = Graph(turns=scalar(0), x=(SIZE,))
    body = g.inner(turn=scalar(0), going=scalar(True), total=(SIZE,))
    total = body("Add", "total", scalar(1.0)) if kernels else "total"
    g("Loop", "turns", None, "x", body=body.returning("going", total))
    return g


@pytest.fixture(scope="module")
def exported(target, tmp_path_factory):
    path = tmp_path_factory.mktemp("loop") / "model.tar"
    counting().compile(target=target).export_library(path)
    return path


def child(code, *arguments, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")
    command = [sys.executable, "-c", INTERRUPT + code, *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=30)


def test_ctrl_c_stops_a_loop_and_leaves_the_model_usable(exported, monkeypatch):
    code = f"""
lib = tw.load_module(sys.argv[1])
graph = tw.GraphModule(lib["default"]())

def by_executor(inputs):
    graph.run(**inputs)
    return [graph.get_output(0).numpy()]

for run in (lib.run, by_executor) * 2:
    run(feed(1))
    try:
        send_soon(0.05)
        run(feed({ENDLESS}))
    except KeyboardInterrupt:
        print(*np.unique(run(feed(3))))
"""
    result = child(code, exported, monkeypatch=monkeypatch)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "3.0\n" * 4)


def test_only_a_handler_that_raises_stops_it(exported, monkeypatch):
    code = f"""
lib = tw.load_module(sys.argv[1])
lib.run(feed(1))
calls = []

def handler(*_):
    calls.append(None)
    if len(calls) == 2:
        raise TimeoutError
    send_soon()

signal.signal(signal.SIGINT, handler)
try:
    send_soon()
    lib.run(feed({ENDLESS}))
except TimeoutError:
    print(len(calls), signal.getsignal(signal.SIGINT) is handler)
"""
    result = child(code, exported, monkeypatch=monkeypatch)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "2 True\n")


def test_the_command_stops_a_loop_that_calls_no_kernel(tmp_path, monkeypatch):
    counting(kernels=False).compile().export_library(tmp_path / "model.tar")
    np.savez(tmp_path / "in.npz", turns=scalar(ENDLESS), x=np.zeros(SIZE, np.float32))
    code = """
from tilewright.cli.main import main
from tilewright.runtime.cpu.entry import NativeEntry

invoke = NativeEntry.invoke
NativeEntry.invoke = lambda self: (send_soon(), invoke(self))
main()
"""
    line = "run", tmp_path / "model.tar", "-i", tmp_path / "in.npz"
    result = child(code, *line, monkeypatch=monkeypatch)
    assert (result.returncode, result.stderr.strip()) == (128 + signal.SIGINT, "")


def test_a_loop_runs_on_any_thread(exported):
    lib, feed = tw.load_module(exported), {"turns": 3, "x": np.zeros(SIZE, np.float32)}
    with ThreadPoolExecutor(1) as pool:
        results = [lib.run(feed), pool.submit(lib.run, feed).result(), lib.run(feed)]
    np.testing.assert_array_equal(results, np.full((3, 1, SIZE), 3))


@pytest.mark.cuda
@pytest.mark.parametrize("stepping", [False, True])
def test_ctrl_c_stops_a_loop_on_a_gpu(tmp_path, monkeypatch, stepping):
    """Even while a turn enters the context. pycuda aborts if that is still pushed at exit."""
    g = Graph(turns=scalar(0), x=(SIZE,))
    body = g.inner(turn=scalar(0), going=scalar(True), total=(SIZE,))
    going = body("Less", body("Gather", "total", scalar(0)), scalar(1.0))
    g("Loop", "turns", scalar(True), "x", body=body.returning(going, "total"))
    g.compile(target="cuda").export_library(tmp_path / "model.tar")
    code = f"""
import itertools
from tilewright.runtime.tensors.cuda.driver import Gpu

main = tw.VirtualMachine(tw.load_module(sys.argv[1]), stepping={stepping})["main"]
main(*feed(1).values())
if not {stepping}:  # By CPU time, so that the native loop has surely begun.
    signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.1)
enter, entries = Gpu.__enter__, itertools.count()
Gpu.__enter__ = lambda gpu: (enter(gpu), next(entries) == 30 and signal.raise_signal(signal.SIGINT))
try:
    main(*feed({ENDLESS}).values())
except KeyboardInterrupt:
    print("stopped")
"""
    result = child(code, tmp_path / "model.tar", monkeypatch=monkeypatch)
    assert (result.returncode, result.stderr, result.stdout) == (0, "", "stopped\n")
