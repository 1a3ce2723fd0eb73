"""Models to tune, and logs that are made up without measuring."""

import random

from tests.models import make_model, node, normal
from tilewright.compiler import tuning_log
from tilewright.target import parse_target
from tilewright.tools.tuning.harness import config_of, moves_from
from tilewright.tools.tuning.tasks import survey

PRODUCTS = make_model(
    [node("MatMul", "x u", "a"), node("MatMul", "a v", "b"), node("MatMul", "b v", "y")],
    {"x": ("rows", 20)},
    {"u": normal(20, 48), "v": normal(48, 48)},
)
FEEDS = {"x": normal(13, 20)}


def surveyed(model, configs=None, target="llvm"):
    records = {key: [config] for key, config in (configs or {}).items()}
    return survey(model, parse_target(target), {}, 3, records)


def wander(found, seed):
    """For each kernel, choices that are some random steps from those it was compiled with."""
    draw, configs = random.Random(seed), {}
    for key, decisions in found.choices.decisions.items():
        moves = list(moves_from(decisions))
        change = draw.choice(sorted({x.change for x in moves}))
        configs[key] = draw.choice([x.config for x in moves if x.change == change])
        assert configs[key] != config_of(decisions)
    return configs


def write_log(path, configs, target="llvm", ratio=0.5):
    machine = tuning_log.identity(parse_target(target))
    records = [tuning_log.Record(key, machine, x, "kept", ratio) for key, x in configs.items()]
    tuning_log.append(path, records)
    return path
