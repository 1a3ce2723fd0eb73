import json
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.cli.conftest import FEEDS, MODEL
from tests.conftest import require_module
from tests.models import assert_close, reference
from tests.passes.networks import residual_network, transformer_block
from tilewright.cli import opt


def one_product():
    return MODEL, FEEDS


@pytest.fixture
def tilewright_opt(monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["tilewright-opt", *line.split()])
        opt.main()
        return capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("stage", "has", "lacks"),
    [
        ("relax", "relax.matmul", "tir.func"),
        ("tir", "vectorized", "vm.func"),
        ("vm", "vm.call @fused_matmul_relu", "relax.func"),
        ("llvm", "define internal void", "compiled"),
        ("asm", "_fused_matmul_relu:", "define "),
    ],
)
def test_emit(tilewright, stage, has, lacks):
    text = tilewright(f"compile model.onnx --emit {stage}")
    assert has in text
    assert lacks not in text


def test_emit_from_a_library(tilewright):
    tilewright("compile model.onnx -o model.tar")
    report = json.loads(tilewright("compile model.tar --emit llvm --json"))
    assert report["text"] == tw.load_module("model.tar").get_source()


def test_emit_for_a_gpu(tilewright):
    require_module("cuda")
    line, target = "compile model.onnx --emit {} --target", "cuda -arch=sm_80"
    assert "__global__" in tilewright(line.format("cuda"), target)
    assert ".target sm_80" in tilewright(line.format("asm"), target)
    assert "use --emit cuda" in tilewright(line.format("llvm"), target, status=1)


@pytest.mark.parametrize(
    ("make", "stage", "level", "passes"),
    [
        (
            residual_network,
            "relax",
            0,
            "relax-fold-scales,relax-channels-last,relax-fold-constants",
        ),
        (one_product, "tir", 3, "vm-lower"),
        pytest.param(
            transformer_block, "relax", 3, "relax-legalize,relax-fuse", marks=pytest.mark.slow
        ),
        (one_product, "vm", 3, "relax-dce"),
    ],
)
def test_printed_ir_goes_through_opt(tilewright, tilewright_opt, make, stage, level, passes):
    model, feeds = make()
    onnx.save(model, "net.onnx")
    tilewright(f"compile net.onnx --emit {stage} --opt-level {level} -o a.mlir")
    Path("net.onnx").unlink()
    Path("elsewhere").mkdir()
    tilewright_opt(f"a.mlir -p {passes} -o elsewhere/b.mlir")
    printed = tilewright_opt(f"a.mlir -p {passes}")
    Path("c.mlir").write_text(printed.out)
    assert not printed.err
    for path in ("elsewhere/b.mlir", "c.mlir"):
        assert_close(tw.compile(path).run(feeds), reference(model, feeds))


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8", "\r\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")],
)
def test_ir_as_other_systems_save_it(tilewright, tilewright_opt, encoding, newline):
    tilewright("compile model.onnx --emit relax -o a.mlir")
    path = Path("a.mlir")
    text = path.read_text()
    path.write_text(f"// A comment.\n{text}", encoding, newline=newline)
    assert tilewright_opt("a.mlir").out.strip() == text.strip()
    tilewright("run a.mlir -i x.npy -o y.npz")
    with np.load("y.npz") as outputs:
        assert_close([outputs["y"]], reference(MODEL, FEEDS))


def test_an_input_shape_sizes_the_random_inputs_of_ir(tilewright):
    tilewright("compile model.onnx --emit relax -o a.mlir")
    printed = tilewright("check model.onnx --library a.mlir --input-shape x=7,6")
    assert "random input x: float32[7, 6]" in printed


def test_an_empty_file_of_ir(tilewright):
    Path("a.mlir").write_text("\n")
    assert "a.mlir is empty" in tilewright("run a.mlir", status=1)


def test_a_failed_opt_leaves_its_output_alone(tilewright, tilewright_opt):
    tilewright("compile model.onnx --emit relax -o a.mlir")
    before = Path("a.mlir").read_text()
    Path("a.mlir.safetensors").unlink()
    with pytest.raises(SystemExit, match="keep the two files together"):
        tilewright_opt("a.mlir -o a.mlir")
    assert Path("a.mlir").read_text() == before


def test_dump_and_time_a_pipeline(tilewright):
    passes = ["relax-legalize", "tir-lower-blocks", "vm-lower", "vm-plan-memory"]
    line = f"compile model.onnx -o m.tar --pipeline {','.join(passes)} --dump-ir ir --time-passes"
    report = json.loads(tilewright(line, "--json"))
    assert [x["name"] for x in report["passes"]] == ["import", *passes, "codegen"]
    dumps = sorted(Path("ir").iterdir())
    assert [x.stem for x in dumps] == [f"0{n}-{x}" for n, x in enumerate(["import", *passes])]
    assert ["tir.block" in x.read_text() for x in dumps] == [False, True, False, False, False]
    assert_close(tw.load_module("m.tar").run(FEEDS), reference(MODEL, FEEDS))


def test_passes_are_timed_though_the_cache_has_the_model(tilewright):
    tilewright("compile model.onnx -o m.tar")
    assert "relax-fuse" in tilewright("compile model.onnx -o m.tar --time-passes")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("compile model.onnx", "name the library with -o"),
        ("compile model.onnx --emit tir -o model.so", "--emit writes text"),
        ("compile model.onnx --emit tir -o model.onnx", "--emit writes text"),
        ("compile model.onnx --emit tir -o absent/a.mlir", "cannot write absent/a.mlir"),
        ("compile absent.onnx -o absent/m.tar", "there is no folder absent"),
        ("compile a.mlir -o m.tar --input-shape x=2,6", "has its shapes already"),
        ("compile model.onnx --emit cuda", "has no cuda code"),
        ("compile model.tar --emit tir", "compiled already"),
        ("compile model.onnx --emit vm --dump-ir x.npy", "cannot make the folder x.npy"),
        ("compile model.onnx --emit vm --pipeline relax-fuze", "no pass 'relax-fuze'"),
        ("compile model.onnx --emit vm --pipeline relax-fuse{", "cannot read the pipeline"),
        ("compile model.onnx --emit vm --pipeline relax-fuse{a=1}", "cannot read the pipeline"),
        ("compile model.onnx -o m.tar --pipeline relax-dce", "vm-lower"),
        ("compile absent.mlir -o m.tar", "cannot read the IR absent.mlir"),
    ],
)
def test_mistakes(tilewright, line, message):
    assert message in tilewright(line, status=1)
