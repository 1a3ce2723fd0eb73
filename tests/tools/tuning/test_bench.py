"""What a worker does, in this process. Nothing here judges a time."""

import math
from dataclasses import replace

import pytest

from tests.models import make_model, node, normal
from tests.tools.tuning.subjects import FEEDS, PRODUCTS, surveyed, wander
from tilewright.tools.tuning.bench import Bench, Conditions, Setup
from tilewright.tools.tuning.harness import Harness

CONDITIONS = Conditions({"rows": 13}, 1 << 16, 0)


@pytest.fixture(scope="module")
def found():
    return surveyed(PRODUCTS)


def test_a_profile_names_each_task_and_counts_the_weights(found):
    profile = Bench(Setup("llvm", 3)).profile(found.artifact, FEEDS, 0)
    assert profile.seconds.keys() == {task.key for task in found.tasks}
    assert profile.footprint > 4 * (20 + 48) * 48


def test_a_candidate_is_checked_before_it_is_timed(found, monkeypatch):
    bench, task = Bench(Setup("llvm", 3)), found.tasks[0]
    config = wander(found, 0)[task.key]
    trial = bench.trial(task, config, CONDITIONS, 3, math.inf)
    assert (trial.config, len(trial.ratios), trial.failure) == (config, 3, "")
    assert len(bench.trial(task, config, CONDITIONS, 3, 0).ratios) == 1
    assert "stale" in bench.trial(task, {"tiles.0": {}}, CONDITIONS, 3, 0).failure

    def miscompile(*arguments, build=Harness.build):
        artifact, decisions = build(*arguments)
        return replace(artifact, weights=tuple(x * 1.001 for x in artifact.weights)), decisions

    monkeypatch.setattr(Harness, "build", miscompile)
    trial = bench.trial(task, config, CONDITIONS, 3, math.inf)
    assert "differs from the default's" in trial.failure
    assert not trial.ratios


def test_a_race_checks_the_whole_model(found):
    bench, good = Bench(Setup("llvm", 3)), found.artifact
    race = bench.race((good, good), FEEDS, 0, 4)
    assert (len(race.tuned), len(race.kernels), race.failure) == (4, 2, "")
    bad = replace(good, weights=tuple(-x for x in good.weights))
    assert "differs" in bench.race((good, bad), FEEDS, 0, 4).failure


def test_a_kernel_whose_dimensions_are_sums_and_products():
    nodes = [node("Concat", "a b", "c", axis=1), node("Flatten", "c", "f", axis=2)]
    nodes += [node("MatMul", "f w", "m"), node("Softmax", "m", "s"), node("MatMul", "s v", "y")]
    inputs = {"a": ("n", "past", 8), "b": ("n", "new", 8)}
    task = surveyed(make_model(nodes, inputs, {"w": normal(8, 24), "v": normal(24, 9)})).tasks[-1]
    conditions = Conditions({"n": 2, "past": 0, "new": 5}, 0, 0)
    trial = Bench(Setup("llvm", 3)).trial(task, task.start, conditions, 1, math.inf)
    assert (len(task.symbols), len(trial.ratios), trial.failure) == (3, 1, "")
