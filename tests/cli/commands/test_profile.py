import json
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.models import make_model, node, normal
from tests.runtime.deployed import runs_released_files
from tests.runtime.files.test_load import RELEASED
from tilewright.tools.profiling import roofline


@pytest.fixture(autouse=True)
def short_probes(monkeypatch):
    monkeypatch.setattr(roofline, "_WORKING_SETS", (64 << 10, 1 << 20))
    monkeypatch.setattr(roofline, "_PEAK_SECONDS", 0)
    monkeypatch.setattr(roofline, "_READ_SECONDS", 0)


def test_table_trace_and_page(tilewright):
    printed = tilewright("profile model.onnx -i x.npy --seconds 0 --trace t.json --html p.html")
    row, limit = (line for line in printed.splitlines() if "fused_matmul_relu" in line)
    assert limit.split()[0] == "1.0"
    assert "100.0%" in row
    assert row.endswith("float32[3,5]  MatMul node 'MatMul_product' and 1 more")
    assert "peak: float32" in printed
    (span,) = (x for x in json.loads(Path("t.json").read_text())["traceEvents"] if x["ph"] == "X")
    assert span["args"]["nodes"] == ["MatMul node 'MatMul_product'", "Relu node 'Relu_y'"]
    assert "tir.func @fused_matmul_relu" in Path("p.html").read_text()


def test_the_speedup_is_bounded_for_any_team(tilewright):
    weights = {"w": normal(256, 64)}
    onnx.save(make_model([node("MatMul", "x w", "y")], {"x": (48, 256)}, weights), "wide.onnx")
    command = "profile wide.onnx --seconds 0 --no-roofline"
    printed = tilewright(command)
    assert "on 64 threads; this is counted work, not a timing" in printed
    assert printed.split()[-3:] == ["100.0%", "100.0%", "matmul"]
    report = json.loads(tilewright(f"{command} --team 2 --team 4096 --json --html p.html"))
    assert '"Assembly": "tw_kernel_0' in Path("p.html").read_text()  # That of a parallel loop.
    bounds = report["total"]["speedup_bounds"]
    assert 1.8 < bounds["2"] <= 2 < bounds["4096"] <= 48 * 64


def test_an_integer_kernel_has_a_roof_of_its_own(tilewright):
    weights = {"w": np.ones((32, 32), np.int8)}
    product = make_model([node("MatMulInteger", "x w", "y")], {"x": ("uint8", (8, 32))}, weights)
    onnx.save(product, "integer.onnx")
    report = json.loads(tilewright("profile integer.onnx --seconds 0 --json"))
    assert report["roofline"]["peaks"].keys() == {"float32", "integer"}
    assert report["total"]["operations"] >= 2 * 8 * 32 * 32
    assert report["total"]["floor_seconds"] > 0


def test_a_change_of_layout_names_no_node_twice(tilewright):
    nodes = [
        node("Conv", "x w", "a"),
        node("Relu", "a", "b"),
        node("GlobalAveragePool", "b", "c"),
        node("Flatten", "c", "d"),
        node("MatMul", "d v", "y"),
    ]
    weights = {"w": normal(8, 4, 1, 1), "v": normal(8, 3)}
    onnx.save(make_model(nodes, {"x": (1, 4, 6, 6)}, weights), "net.onnx")
    calls = json.loads(tilewright("profile net.onnx --seconds 0 --no-roofline --json"))["calls"]
    assert {x.split()[0] for x in calls[-1]["nodes"]} - {"Flatten"} == {"MatMul"}


@runs_released_files
def test_a_library_without_counts(tilewright):
    printed = tilewright("profile --seconds 0 --calls --html p.html", str(RELEASED / "v1.tar"))
    assert "does not record its operations" in printed
    assert '"Assembly": "tw_kernel_0_' in Path("p.html").read_text()


@pytest.mark.cuda
def test_a_simulated_gpu_has_counts_but_no_times(tilewright, simulator):
    report = json.loads(tilewright("profile model.onnx --target cuda --json --html p.html"))
    assert (report["simulated"], report["roofline"], report["total"]["seconds"]) == (
        True,
        None,
        None,
    )
    assert report["total"]["operations"] >= 2 * 6 * 5
    assert '"CUDA C": "extern' in Path("p.html").read_text()
    assert "no times" in tilewright("profile model.onnx --target cuda --trace t.json", status=1)
