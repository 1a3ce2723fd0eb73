"""`tilewright tune`, and what the other commands do with its log. Nothing here judges a time."""

import io
import json
import re
import sys
from pathlib import Path

import pytest

import tilewright as tw
from tests.cli.conftest import MODEL
from tests.tools.tuning.subjects import surveyed, wander, write_log
from tilewright.compiler import tuning_log
from tilewright.tools.checking import bisection, differences


@pytest.fixture
def log(tilewright):
    return write_log(Path("tuned.jsonl"), wander(surveyed(MODEL), 0))


@pytest.mark.slow
def test_each_run_goes_on_from_the_last(tilewright):
    """The budget is spent before the search begins, so each run tries just one new candidate."""
    line = "tune model.onnx --log log --budget 1e-9 --timeout 3600 --dim rows=7"
    assert re.search(r"fused_matmul_relu +1 +100.0% +1\b", tilewright(line))
    report = json.loads(tilewright(f"{line} --json"))
    records = tuning_log.read(Path("log"))
    assert {x.kernel for x in records} == {report["kernels"][0]["key"]}
    assert len({tuning_log.config_key(x.choices) for x in records}) == 2, records
    assert all(x.dims == {"rows": 7} and x.ratio for x in records), records


def test_it_is_quiet_in_a_pipe(tilewright, monkeypatch):
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    tilewright("tune model.onnx --log log --budget 0.1 --dim rows=7")
    assert stderr.getvalue() == ""


def test_check_looks_for_a_difference_under_the_log(tilewright, log, monkeypatch):
    sources, compile_model = [], bisection.compile_model

    def watched(*arguments):
        sources.append((artifact := compile_model(*arguments)).source)
        return artifact

    monkeypatch.setattr(bisection, "compile_model", watched)
    monkeypatch.setattr(differences, "_relative_error", lambda got, want: float(want.min() >= 0))
    assert "diverges at Relu" in tilewright(f"check model.onnx --tuning-log {log}", status=3)
    assert tw.compile(MODEL, tuning_log=log).get_source() in sources


def test_inspect_applies_a_log(tilewright, log):
    facts = json.loads(tilewright(f"inspect model.onnx --tuning-log {log} --json"))
    assert facts["code_bytes"] == len(tw.compile(MODEL, tuning_log=log).artifact.code)


def test_compile_applies_a_log(tilewright, log):
    for stage in ("tir", "llvm"):
        line = f"compile model.onnx --emit {stage}"
        assert tilewright(line) != (tuned := tilewright(f"{line} --tuning-log {log}"))
    assert tuned == tw.compile(MODEL, tuning_log=log).get_source()


def test_bench_labels_its_figures(tilewright, log, monkeypatch):
    def labels(options):
        text = tilewright(f"bench {options} --seconds 0")
        return re.findall(r"^(\w+): +mean .* median .* standard deviation", text, re.M), text

    assert labels("model.onnx")[0] == ["Baseline"]
    found, text = labels(f"model.onnx --tuning-log {log} --compare")
    assert found == ["Tuned", "Baseline"]
    assert "covers 1 of the 1 kernels" in text
    monkeypatch.setenv("TILEWRIGHT_TUNING_LOG", str(log))
    assert labels("model.onnx")[0] == ["Tuned"]
    found, text = labels("model.onnx --input-shape x=3,6")
    assert found == ["Baseline"]
    assert "covers 0 of the 1 kernels" in text
    tilewright("compile model.onnx -o model.tar")
    assert labels("model.tar")[0] == ["Library"]
    assert "compiled already" in tilewright(f"bench model.tar --tuning-log {log}", status=1)
    assert "needs a model" in tilewright("bench model.tar --compare", status=1)
