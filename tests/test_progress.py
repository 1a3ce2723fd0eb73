"""What a compile from Python shows on a terminal, and what it logs."""

import logging
import os
import re
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import onnx
import pytest
from xdsl.passes import ModulePass

import tilewright as tw
from tests.models import make_model, node
from tests.terminal import on_a_terminal
from tilewright import progress

MODEL = make_model([node("Relu", "x", "y")], {"x": (2,)})


@dataclass(frozen=True)
class Calling(ModulePass):
    name = "calling"
    function: object

    def apply(self, ctx, op):
        self.function()


def compile_calling(function, model=MODEL):
    return tw.compile(model, pipeline=lambda passes: [Calling(function), *passes])


@pytest.fixture(autouse=True)
def short_moment(monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_PROGRESS", raising=False)
    monkeypatch.setattr(progress, "_MOMENT_SECONDS", 0.001)
    monkeypatch.setattr(progress, "_REDRAW_SECONDS", 0.01)


def test_a_long_compile_shows_its_step_and_leaves_only_other_output(monkeypatch, tmp_path):
    onnx.save(MODEL, path := tmp_path / "a\x1b[2J.onnx")

    def long_pass():
        progress.count(3, 8)
        terminal.wait_for(re.escape(r"compiling a\x1b[2J.onnx: calling, 3 of 8 kernels ("))

    def after_pass(name, _):
        if name == "calling":
            print("seen", file=sys.stderr)

    with on_a_terminal(monkeypatch) as terminal:
        tw.compile(path, pipeline=lambda x: [Calling(long_pass), *x], after_pass=after_pass)
    assert terminal.screen() == ["seen", ""]


def test_a_quick_compile_shows_nothing(monkeypatch):
    monkeypatch.setattr(progress, "_MOMENT_SECONDS", 600)
    with on_a_terminal(monkeypatch) as terminal:
        compile_calling(lambda: None)
    assert terminal.received == ""


def test_nothing_shows_in_a_pipe_or_when_turned_off(monkeypatch, capfd):
    compile_calling(lambda: time.sleep(0.05))
    assert capfd.readouterr() == ("", "")
    monkeypatch.setenv("TILEWRIGHT_PROGRESS", "off")
    with on_a_terminal(monkeypatch) as terminal:
        compile_calling(lambda: time.sleep(0.05))
    assert terminal.received == ""


def test_threads_share_one_line(monkeypatch):
    seen = threading.Event()
    with on_a_terminal(monkeypatch) as terminal, ThreadPoolExecutor() as pool:
        compiles = [pool.submit(compile_calling, lambda: seen.wait(30)) for _ in range(2)]
        terminal.wait_for(r"calling \(\d+ s\) \| compiling a model: calling")
        seen.set()
        assert all(future.result().inputs for future in compiles)
    assert terminal.screen() == [""]


def test_ctrl_c_erases_the_line_and_ends_its_thread(monkeypatch):
    def interrupted():
        terminal.wait_for("calling")
        signal.default_int_handler(signal.SIGINT, None)

    with on_a_terminal(monkeypatch) as terminal, pytest.raises(KeyboardInterrupt):
        compile_calling(interrupted)
    assert terminal.screen() == [""]
    assert "tilewright-progress" not in [thread.name for thread in threading.enumerate()]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_shows_only_its_own_work(monkeypatch):
    seen = threading.Event()
    with on_a_terminal(monkeypatch) as terminal, ThreadPoolExecutor() as pool:
        pool.submit(compile_calling, lambda: seen.wait(30))
        terminal.wait_for("calling")
        if (child := os.fork()) == 0:
            with progress.working("the child"):
                time.sleep(60)
            os._exit(0)
        try:
            terminal.wait_for("the child")
        finally:
            os.kill(child, signal.SIGKILL)
            os.waitpid(child, 0)
            seen.set()
    assert " | " not in terminal.received


def test_a_compile_logs_and_a_cache_hit_does_not(monkeypatch, caplog, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(progress, "_LOG_SECONDS", 0)
    caplog.set_level(logging.INFO, "tilewright")
    tw.compile(MODEL)
    first, *steps, last = caplog.messages
    assert first == "compiling a model"
    assert any(x.startswith("compiling a model: relax-fuse (") for x in steps)
    assert re.fullmatch(r"finished compiling a model in [\d.]+ s", last)
    caplog.clear()
    tw.compile(MODEL)
    assert caplog.messages == []
