"""The command in a process of its own: on a terminal, in a pipe, and interrupted."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.terminal import on_a_terminal

MAIN = "from tilewright.cli.main import main; main()"
# Ctrl-C arrives once a part of the output has been written.
INTERRUPTED = f"""
import os, signal, numpy
from tilewright.runtime.files import archive
archive._weight_pieces = numpy.save = lambda *_, **__: os.kill(os.getpid(), signal.SIGINT)
signal.signal(signal.SIGINT, signal.default_int_handler)
{MAIN}
"""


@pytest.fixture
def library(tilewright):
    tilewright("compile model.onnx -o model.tar")  # This also fills the cache.
    return Path("model.tar").rename("library.tar").name


def test_progress_shows_only_on_a_terminal(library, monkeypatch):
    command = [sys.executable, "-c", MAIN, "bench", library, "--seconds", "0"]
    with on_a_terminal(monkeypatch) as terminal:
        assert b"latency" in subprocess.check_output(command, stderr=sys.stderr)
        terminal.wait_for("measuring")
    assert terminal.screen() == [""]

    monkeypatch.setenv("FORCE_COLOR", "1")
    piped = subprocess.run(command, capture_output=True, check=True)
    assert piped.stderr == b""
    assert b"\x1b" not in piped.stdout


@pytest.mark.parametrize("line", ["compile model.onnx -o old.tar", "run model.onnx -o old.npz"])
def test_ctrl_c_leaves_the_old_file(library, line):
    (old := Path(line.split()[-1])).write_text("as it was")
    before = set(Path().iterdir())
    result = subprocess.run([sys.executable, "-c", INTERRUPTED, *line.split()], capture_output=True)
    assert (result.returncode, result.stderr.strip()) == (130, b"")
    assert old.read_text() == "as it was"
    assert set(Path().iterdir()) == before
