"""Records in place of the cost model. `TILEWRIGHT_TEST_SEED` takes other walks."""

import os
import warnings

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tests.tools.tuning.subjects import FEEDS, PRODUCTS, surveyed, wander, write_log

SEED = os.environ.get("TILEWRIGHT_TEST_SEED", "0")
MIXED = make_model(
    [
        node("Conv", "image w", "c", pads=[1] * 4),
        node("Relu", "c", "r"),
        node("Conv", "r g", "grouped", strides=[2, 2], group=2),
        node("MatMul", "x u", "product"),
        node("MatMul", "p q", "batched"),
        node("MatMulInteger", "bytes b", "integers"),
    ],
    {
        "image": (1, 32, 13, 15),
        "x": ("rows", 70),
        "p": (3, 21, 40),
        "q": (3, 40, 27),
        "bytes": ("uint8", ("rows", 72)),
    },
    {
        "w": normal(32, 32, 3, 3),
        "g": normal(40, 16, 3, 3),
        "u": normal(70, 50),
        "b": (normal(72, 37) * 30).astype(np.int8) // 2,
    },
    ["grouped", "product", "batched", "integers"],
)
HALVES = make_model(
    [node("MatMul", "x u", "y")], {"x": ("float16", (70, 50))}, {"u": normal(50, 40).astype("f2")}
)
MIXED_FEEDS = {
    "image": normal(1, 32, 13, 15),
    "x": normal(29, 70),
    "p": normal(3, 21, 40),
    "q": normal(3, 40, 27),
    "bytes": np.abs(normal(29, 72) * 40).astype(np.uint8),
}


def walk(model, feeds, target, steps, tolerance=1e-4):
    found, want = surveyed(model, target=target), reference(model, feeds)
    for step in range(steps):
        configs = wander(found, f"{SEED} {step}")
        source, found = found.artifact.source, surveyed(model, configs, target)
        assert not found.choices.stale
        assert found.choices.applied == configs.keys()
        assert found.artifact.source != source
        assert_close(tw.Module.from_artifact(found.artifact).run(feeds), want, tolerance)


@pytest.mark.parametrize("steps", [2, pytest.param(6, marks=pytest.mark.slow)])
def test_any_allowed_choice_keeps_the_meaning(steps):
    walk(MIXED, MIXED_FEEDS, "llvm", steps)


@pytest.mark.cuda
@pytest.mark.slow
def test_any_allowed_choice_keeps_the_meaning_on_a_gpu():
    walk(MIXED, MIXED_FEEDS, "cuda", 4)
    walk(HALVES, {"x": normal(70, 50).astype("f2")}, "cuda", 4, 1e-2)


@pytest.fixture(scope="module")
def found():
    return surveyed(PRODUCTS)


def test_equal_kernels_are_one_task(found):
    assert sorted(task.calls for task in found.tasks) == [1, 2]


def test_every_way_of_naming_a_log_applies_it_and_is_cached_apart(found, tmp_path, monkeypatch):
    configs = wander(found, 0)
    log, tuned = write_log(tmp_path / "log", configs), surveyed(PRODUCTS, configs).artifact.code
    default = tw.compile(PRODUCTS).artifact.code
    assert default != tuned
    assert tw.compile(PRODUCTS, "llvm", None, 3, log).artifact.code == tuned
    assert tw.compile(PRODUCTS, tuning_log=log, after_pass=lambda *_: 0).artifact.code == tuned
    monkeypatch.setenv("TILEWRIGHT_TUNING_LOG", str(log))
    assert tw.compile(PRODUCTS).artifact.code == tuned
    assert tw.compile(PRODUCTS, tuning_log="").artifact.code == default
    log.write_text("")
    assert tw.compile(PRODUCTS).artifact.code == default


def test_stale_records_give_way_to_the_next_with_a_warning(found, tmp_path):
    task, log = found.tasks[0], tmp_path / "log"
    good = wander(found, 0)[task.key]
    tiles = task.start["tiles.0"]
    wrong = [{"rows": 0}, {"rows": 9999}, {"vectors": -1}, {"rows": 1.5}, {"rows": True}]
    wrong += [{"block": 0}, {"block": 1 << 70}, {"depth": 0}, {"prefetch": "no"}, {"new": 1}]
    stale = [{"tiles.0": tiles | x} for x in wrong]
    stale += [{"tiles.0": None}, {"tiles.0": [1]}, {"tiles.0": {}}, {"tiles.7": tiles}]
    for config in stale:
        write_log(log, {task.key: config})
    write_log(log, {task.key: good}, ratio=0.9)
    for _ in range(2):  # The cache must not silence it.
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            lib = tw.compile(PRODUCTS, tuning_log=log)
        assert sum("stale tuning record" in str(x.message) for x in caught) == len(stale)
    assert lib.artifact.code == surveyed(PRODUCTS, {task.key: good}).artifact.code
    assert_close(lib.run(FEEDS), reference(PRODUCTS, FEEDS))
