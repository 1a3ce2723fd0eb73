"""Custom pipelines, and the tutorial that uses them, run as its reader would run it."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from xdsl.dialects import arith
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

import tilewright as tw
from tests.models import make_model, node, normal
from tilewright.dialects import relax

TUTORIAL = (Path(__file__).parents[2] / "docs" / "extending.md").read_text()
SUM = make_model([node("Add", "a b", "y")], {"a": (8,), "b": (8,)})
FEEDS = {"a": normal(8), "b": normal(8, seed=1)}


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", TUTORIAL, re.MULTILINE | re.DOTALL)


def run_python_blocks(folder, monkeypatch):
    monkeypatch.chdir(folder)
    monkeypatch.syspath_prepend(folder)
    filed = [block for block in blocks("python") if block.startswith("# my_passes.py")]
    Path("my_passes.py").write_text("\n".join(filed))
    try:
        exec("\n".join(block for block in blocks("python") if block not in filed), {})
    finally:
        sys.modules.pop("my_passes", None)


def test_the_tutorial_in_python(tmp_path, monkeypatch, capsys):
    run_python_blocks(tmp_path, monkeypatch)
    assert re.search(r"< 4 unrolled \{\s+tir.for \S+ < 2 unrolled", capsys.readouterr().out)


@pytest.mark.slow
def test_the_tutorial_in_a_shell(tmp_path, monkeypatch):
    run_python_blocks(tmp_path, monkeypatch)
    # What pip would leave of the reader's package.
    ((group, points),) = tomllib.loads(blocks("toml")[0])["project"]["entry-points"].items()
    (record := tmp_path / "my_passes-1.dist-info").mkdir()
    (record / "METADATA").write_text("Name: my_passes\nVersion: 1\n")
    lines = (f"{name} = {value}" for name, value in points.items())
    (record / "entry_points.txt").write_text("\n".join([f"[{group}]", *lines]))
    for variable, first in (("PYTHONPATH", tmp_path), ("PATH", sysconfig.get_path("scripts"))):
        monkeypatch.setenv(variable, str(first), prepend=os.pathsep)
    result = subprocess.run(["sh", "-ec", "".join(blocks("sh"))], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "relax.gelu_tanh" in Path("approximate.mlir").read_text()


@dataclass(frozen=True)
class SubtractInPlace(ModulePass):
    name = "subtract-in-place"

    def apply(self, ctx, op):
        for add in [x for x in op.walk() if isinstance(x, arith.AddfOp)]:
            Rewriter.replace_op(add, arith.SubfOp(*add.operands))


@dataclass(frozen=True)
class DropOperand(ModulePass):
    name = "drop-operand"

    def apply(self, ctx, op):
        add = next(x for x in op.walk() if isinstance(x, relax.ELEMENTWISE["add"]))
        add.operands = add.operands[:1]


def test_a_pass_may_edit_a_kernel_in_place_and_the_cache_stays_out_of_it():
    for edit, want in [(None, np.add), (lambda passes: [*passes, SubtractInPlace()], np.subtract)]:
        (got,) = tw.compile(SUM, pipeline=edit).run(FEEDS)
        np.testing.assert_array_equal(got, want(FEEDS["a"], FEEDS["b"]))


def test_a_pass_given_by_name_gets_the_target():
    def source(schedule):
        passes = ["relax-legalize", schedule, "vm-lower,vm-plan-memory"]
        return tw.compile(SUM, "llvm -vector-width=128", pipeline=passes).get_source()

    assert "<4 x float>" in source("tir-schedule-cpu")
    assert "<8 x float>" in source('tir-schedule-cpu{target="llvm -vector-width=256"}')


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"pipeline": [DropOperand()]}, "invalid IR after drop-operand"),
        ({"pipeline": [DropOperand]}, "instances of ModulePass"),
        ({"pipeline": lambda passes: None}, "cannot hold None"),
        ({"after_pass": "print"}, "after_pass must be a function"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(SUM, **options)
