"""The GPU benchmark's workings, without a GPU."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks import gpu
from benchmarks.__main__ import main
from tests.conftest import require_module
from tests.models import make_model, node, normal


@pytest.fixture
def zoo(tmp_path: Path) -> Path:
    model = make_model([node("Sub", "a b", "y")], {"a": (4,), "b": (4,)})
    (tmp_path / "sub").mkdir()
    onnx.save(model, tmp_path / "sub" / "model.onnx")
    np.savez(tmp_path / "sub" / "four", a=normal(4), b=np.ones(4, np.float32))
    return tmp_path


@pytest.mark.cuda
@pytest.mark.usefixtures("simulator")
def test_a_simulated_device_is_never_timed(zoo: Path, capsys) -> None:
    with pytest.raises(SystemExit, match="1"):
        main(["gpu", str(zoo)])
    printed = capsys.readouterr()
    assert "simulated" in printed.err
    assert printed.out == ""


@pytest.mark.slow
@pytest.mark.cuda
def test_launches_and_graphs_are_both_checked(zoo: Path, monkeypatch) -> None:
    monkeypatch.setattr(gpu, "real_device_name", lambda: "a test's device")
    monkeypatch.setattr(gpu, "installed_peers", list)
    main(["gpu", str(zoo), "--rounds=1", "--seconds=0", f"--json={zoo / 'results.json'}"])
    results = json.loads((zoo / "results.json").read_text())
    (row,) = results["rows"]
    assert results["machine"]["gpu"] == "a test's device"
    assert {"tilewright_ms", "tilewright_graph_ms"} <= row.keys()
    assert (row["error"], row["ratio"]) == (0, None)


@pytest.mark.slow
def test_pytorch_gets_its_inputs_in_the_onnx_models_order(zoo: Path) -> None:
    torch = require_module("torch")

    class Sub(torch.nn.Module):
        def forward(self, a, others):
            return a - others[0]

    program = torch.export.export(Sub(), (torch.ones(4), [torch.ones(4)]))
    torch.export.save(program, zoo / "sub" / gpu.TORCH_PROGRAM)
    run = gpu.load_pytorch(zoo / "sub" / "model.onnx", 1, None, device="cpu")
    (y,) = run({"b": np.ones(4, np.float32), "a": np.float32([1, 2, 3, 4])})
    assert y.tolist() == [0, 1, 2, 3]
