import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import make_model, node, normal
from tilewright.cli.main import main

MODEL = make_model(
    [node("MatMul", "x w", "product"), node("Relu", "product", "y")],
    {"x": ("rows", 6)},
    {"w": normal(6, 5)},
)
FEEDS = {"x": normal(3, 6)}

Command = Callable[..., str]


@pytest.fixture
def tilewright(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys) -> Command:
    """Runs the command beside model.onnx and x.npy. Gives stdout, or stderr if it has an error."""
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.save("x.npy", FEEDS["x"])

    def run(line: str, *more: str, status: int = 0) -> str:
        monkeypatch.setattr(sys, "argv", ["tilewright", *line.split(), *more])
        with pytest.raises(SystemExit) as exit_:
            main()
        printed = capsys.readouterr()
        assert exit_.value.code == status, printed.err
        return printed.err if status in (1, 2) else printed.out

    return run
