"""The tuner's decisions, on a machine whose clock and times are made up."""

import itertools
import math
import random

import pytest

import tilewright as tw
from tilewright.compiler import tuning_log
from tilewright.target import parse_target
from tilewright.tools.tuning.crew import Crew, Failure
from tilewright.tools.tuning.results import Move, Profile, Race, Trial
from tilewright.tools.tuning.tasks import Task
from tilewright.tools.tuning.tuner import Subject, Tuner

TARGET = parse_target("llvm")
SHARES = {"big": 0.6, "small": 0.15}
START = {"x": 0, "y": 0}


def bowl(config):
    """The time over the default's. It is least at (4, -3), which the cost model does not know."""
    return (40 + (config["x"] - 4) ** 2 + (config["y"] + 3) ** 2) / 65


class Machine:
    """A worker on which each job takes a second."""

    def __init__(self, time=bowl, in_model=None, whole=None, noise=0.0):
        self.time, self.noise, self.random = time, noise, random.Random(0)
        self.in_model = in_model or (lambda key, config: time(config))
        self.whole, self.now, self.tried = whole, 0, []

    def run(self, job):
        self.now += 1
        return getattr(self, job.method)(*job.arguments)

    def close(self):
        pass

    def profile(self, *_):
        return Profile(SHARES, 1.0, 0)

    def trial(self, task, config, conditions, rounds, cutoff):
        self.tried.append((task.key, config["x"], config["y"], rounds))
        if (time := self.time(config)) is None:
            return Failure("its worker died")
        ratios = [time * math.exp(self.random.gauss(0, self.noise)) for _ in range(rounds)]
        steps = itertools.product("xy", (1, -1))
        moves = [Move(config | {a: config[a] + n}, f"{a} {n}", 1.0) for a, n in steps]
        return Trial(config, tuple(ratios), time, tuple(moves))

    def race(self, artifacts, *_):
        old, new = ({key: self.in_model(key, x) for key, x in side.items()} for side in artifacts)
        kernels = {key: time / old.get(key, 1) for key, time in new.items()}
        total = 1 + sum(SHARES[key] * (ratio - 1) for key, ratio in kernels.items())
        return self.whole or Race((1.0,), (total,), kernels)


@pytest.fixture
def log(tmp_path):
    (path := tmp_path / "log.jsonl").touch()
    return path


def tune(log, machine, budget, others=(), progress=lambda *_: None):
    tasks = [Task(key, key, "", 0, (), 1, START) for key in (*SHARES, "never called")]
    subject = Subject(TARGET, tasks, {}, dict, {}, {})
    crew = Crew([*others, machine])
    return Tuner(subject, crew, log, budget, 1, progress, 0, lambda: machine.now).run()


def applied(log):
    return {key: x[0] for key, x in tuning_log.winners(tuning_log.read(log), TARGET).items()}


def test_it_finds_the_best_and_spends_its_budget_where_the_time_is(log):
    result = tune(log, machine := Machine(), 200)
    assert applied(log) == dict.fromkeys(SHARES, {"x": 4, "y": -3})  # noqa: RUF024
    big, small = result.kernels
    assert 3 < big.trials / small.trials < 5
    assert 140 < machine.now <= 200
    assert result.tuned_seconds == pytest.approx(1 - 0.75 * 25 / 65)


def test_the_cost_model_orders_the_candidates(log):
    class Informed(Machine):
        def trial(self, task, config, *more):
            trial = super().trial(task, config, *more)
            moves = (Move(x.config, "", bowl(x.config) / bowl(config)) for x in trial.moves)
            return Trial(config, trial.ratios, 1, tuple(moves))

    tune(log, machine := Informed(), 30)
    assert ("big", 4, -3, 3) in [x for x in machine.tried if x[0] == "big"][:9]


def test_luck_in_the_search_is_not_kept(log):
    result = tune(log, Machine(lambda _: 1.01, lambda *_: 0.5, noise=0.05), 200)
    assert min(x.ratio for x in tuning_log.read(log) if x.status == "timed") < 0.97
    assert (applied(log), result.tuned_seconds) == ({}, None)


def test_a_winner_that_loses_inside_the_model_is_dropped_alone(log):
    tune(log, Machine(in_model=lambda key, _: 1.01 if key == "small" else 0.7), 100)
    assert applied(log).keys() == {"big"}


def test_a_runner_up_that_is_faster_inside_the_model_wins(log):
    def in_model(key, config):
        return 0.5 if (key, config) == ("big", {"x": 3, "y": -2}) else bowl(config)

    result = tune(log, Machine(in_model=in_model), 200)
    assert applied(log) == {"big": {"x": 3, "y": -2}, "small": {"x": 4, "y": -3}}
    assert result.kernels[0].ratio == pytest.approx(0.5)


@pytest.mark.parametrize("whole", [Race((1.0,), (1.001,)), Race(failure="wrong"), Failure("died")])
def test_nothing_stays_unless_the_whole_model_gains(log, whole):
    tune(log, Machine(), 60)
    assert applied(log).keys() == SHARES.keys()
    assert tune(log, Machine(whole=whole), 60).tuned_seconds is None
    assert applied(log) == {}


def test_candidates_that_fail_are_logged_and_not_tried_again(log):
    machine = Machine(lambda config: None if config["x"] > 1 else bowl(config))
    result = tune(log, machine, 150)
    failed = [x for x in tuning_log.read(log) if x.status == "failed"]
    assert len(failed) == result.failures > 0
    assert applied(log)["big"] == {"x": 1, "y": -3}
    tune(log, machine, 300)
    crashes = [x for x in machine.tried if x[1] > 1]
    assert len(crashes) == len(set(crashes))


def test_a_killed_run_applies_nothing_and_is_resumed(log):
    def kill(done, _):
        if done > 0.15:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tune(log, first := Machine(), 100, progress=kill)
    assert len(tuning_log.read(log)) > 10
    assert applied(log) == {}
    tune(log, second := Machine(), 60)
    repeated = {x for x in set(first.tried) & set(second.tried) if x[0] == "big" and x[3]}
    assert len(repeated) == 2  # The two best, to go on from.
    assert applied(log)["big"] == {"x": 4, "y": -3}


def test_a_lost_worker_leaves_its_job_to_the_others(log):
    class Doomed(Machine):
        def run(self, job):
            if self.now == 5:
                raise tw.Error("lost")
            return super().run(job)

    result = tune(log, Machine(), 100, [doomed := Doomed()])
    assert doomed.tried
    assert result.failures == 0
    assert applied(log)["big"] == {"x": 4, "y": -3}
