"""The GPU benchmark's workings, without a GPU."""

import json
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks import gpu, gpu_engines
from benchmarks.__main__ import BENCHMARKS, main
from benchmarks.measure import error
from benchmarks.worker import Failure, Worker
from benchmarks.zoo import find_models
from tests.conftest import require_module
from tests.models import make_model, node, normal, reference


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
    assert results["machine"]["gpu"] == "a test's device"
    assert [row["copies"] for row in results["rows"]] == ["yes", "no"]
    for row in results["rows"]:
        assert {"tilewright_ms", "tilewright_graph_ms"} <= row.keys()
        assert (row["error"], row["ratio"]) == (0, None)


def test_an_interrupted_run_reports_the_rows_that_it_has(zoo: Path, monkeypatch, capsys) -> None:
    def interrupted(model, options):
        yield {"workload": "finished"}
        raise KeyboardInterrupt

    monkeypatch.setitem(BENCHMARKS, "scaling", interrupted)
    with pytest.raises((SystemExit, KeyboardInterrupt), match="130"):
        main(["scaling", str(zoo), f"--json={zoo / 'results.json'}"])
    assert "finished" in capsys.readouterr().out
    assert len(json.loads((zoo / "results.json").read_text())["rows"]) == 1


def test_an_engine_that_hangs_is_given_up() -> None:
    with pytest.raises(Failure, match="no answer"):
        Worker(time.sleep, 1000, patience=0.1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["classifier", "minilm", "smollm2"])
def test_pytorch_and_onnx_get_the_same_model(name: str, tmp_path: Path) -> None:
    torch, transformers = map(require_module, ("torch", "transformers"))
    from benchmarks import torch_models

    recipes = {
        "classifier": partial(
            torch_models.classifier, transformers.ResNetConfig, 2, depths=[1] * 4
        ),
        "minilm": partial(torch_models.minilm, layers=1),
        "smollm2": partial(torch_models.smollm2, layers=1),
    }
    # Both change PyTorch's global state.
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        torch_models.write(recipes[name], tmp_path / name)
        (model,) = find_models(tmp_path, [name], [])
        run = gpu_engines.load_pytorch(model.path, 1, None, device="cpu")
        for workload in model.workloads:
            feeds = dict(reversed(workload.feeds().items()))
            assert error(run(feeds), reference(onnx.load(model.path), feeds)) < 1e-5
