"""A name stays text wherever it is written: in IR, generated code, JSON and files."""

import json
import re

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_module, require_tool
from tests.models import assert_close, make_model, node, normal
from tilewright.compiler.pipeline import parse_module
from tilewright.dialects.relax.constants import attach_weights, weight_table
from tilewright.frontend import import_model

NAMES = [
    '*/ #error "escaped" /*', "\n#error escaped\r\n", "back\\", "??/", "%s%n{0}{", "a\0b", "a\0c",
    "é模型🙂\u2028\u202e", "\x1b[31m\x7f", "%i0", "?size", "0", " ", "int", "min", "threadIdx",
    "tw_kernel_0", "__metadata__", "../../up", "a@0123456789ab", "long" * 20000,
]  # fmt: skip


@pytest.fixture(scope="module")
def model():
    """Each name is that of an input, a dimension and a node, and begins a weight's and more."""
    nodes = [node("Concat", NAMES, "joined", axis=0)]
    nodes += [node("Add", ["joined", f"{x}w"], [f"{x}y"], name=x) for x in NAMES[:-3]]
    nodes += [node("Gather", [f"{x}w", "index"], [f"{x}y"], name=x) for x in NAMES[-3:]]
    weights = {f"{x}w": normal(20, seed=seed) for seed, x in enumerate(NAMES)}
    inputs = {x: (x, 20) for x in NAMES} | {"index": ("int64", (1,))}
    return make_model(nodes, inputs, weights, [f"{x}y" for x in NAMES])


FEED = {x: normal(n % 3, 20, seed=n) for n, x in enumerate(NAMES)} | {"index": np.int64([4])}


def assert_right(lib: tw.Module) -> None:
    assert [x.name for x in lib.inputs] == list(FEED)
    assert [x.name for x in lib.outputs] == [f"{x}y" for x in NAMES]
    joined = np.concatenate([FEED[x] for x in NAMES])
    weights = [normal(20, seed=seed) for seed in range(len(NAMES))]
    assert_close(lib.run(FEED), [joined + w for w in weights[:-3]] + [w[4:5] for w in weights[-3:]])
    with pytest.raises(tw.Error, match=r"Gather node .* index 20 is out of range"):
        lib.run(FEED | {"index": np.int64([20])})


@pytest.fixture(scope="module")
def lib(model):
    return tw.compile(model)


def test_in_process_and_in_json(lib):
    assert_right(lib)
    assert [x["name"] for x in json.loads(lib.get_graph_json())["inputs"]] == list(FEED)


@pytest.mark.parametrize("suffix", [".tar", ".so"])
def test_in_a_library(lib, tmp_path, suffix):
    if suffix == ".so":
        require_tool("cc")
    lib.export_library(tmp_path / f"lib{suffix}")
    assert_right(tw.load_module(tmp_path / f"lib{suffix}"))


def test_in_saved_weights(lib):
    params = tw.load_param_dict(tw.save_param_dict(lib.get_params()))
    assert sorted(params) == sorted(f"{x}w" for x in NAMES)


def test_in_ir(model):
    module = import_model(model, {})
    parsed = parse_module(str(module))
    assert str(parsed) == str(module)
    attach_weights(parsed, weight_table(module))
    assert_right(tw.compile(parsed, opt_level=0))


def test_in_cuda_c(model):
    require_module("cuda")
    source = tw.compile(model, "cuda -arch=sm_80").get_source()
    assert not re.search(r'#error|"escaped"|\0', source)
