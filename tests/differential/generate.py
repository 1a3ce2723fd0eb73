"""From a seed to a graph."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tests.differential import layers
from tests.differential.graph import Dim, Graph, Settings, Value
from tests.differential.grower import Grower, elements
from tests.differential.oracle import Unfit, need
from tests.differential.rounding import largest
from tests.differential.steps import DTYPES, STEPS

__all__ = ["BATCH", "Options", "generate", "joined", "layers"]  # Importing `layers` adds its steps.

BATCH = 10
"""Seeds with the same quotient by this have the same settings, and can be joined."""


@dataclass(frozen=True)
class Options:
    nodes: int = 3
    target: str = "llvm"


def _settings(seed: int, target: str) -> Settings:
    rng = random.Random(f"settings {seed // BATCH}")
    return Settings(rng.choice([11, 13, 17, 18, 21, 23, 23]), target, rng.choice([2, 2, 3, 5]))


def _first_input(g: Grower) -> Value:
    shape: list[Dim] = [g.size() for _ in range(g.choice([0, *[1, 2, 2, 2, 3, 3, 4, 4] * 3, 5]))]
    while elements(shape) > 3000:
        shape[g.randrange(len(shape))] = g.randint(1, 3)
    if g.chance(0.15):  # Large enough for blocking, for threads and for the other algorithms.
        image = [g.choice([1, 1, 2]), g.choice([3, 16, 32, 64]), *g.choices([7, 12, 14, 19], k=2)]
        shape = g.choice([image, image, [g.choice([1, 13, 50]), g.choice([64, 130, 600])]])
    for axis in range(len(shape)):
        if g.chance(0.12):
            shape[axis] = 0 if g.chance(0.12) else g.open_size()
    return g.input(shape, *g.choices(list(DTYPES), list(DTYPES.values())))


def _is_telling(x: Value) -> bool:
    """Whether the allowance for rounding is small enough that a wrong answer would show."""
    return all(e <= 0.1 * max(largest(a), 0.5) for a, e in zip(x.arrays, x.errors))


def _extend(g: Grower) -> None:
    """Draw a step, and look for a value that suits it, which at first is a new input."""
    (step,), count = g.choices(list(STEPS), list(STEPS.values())), len(g.values)
    is_fresh = not count or g.chance(0.02)
    for _ in range(12 if is_fresh else 3):
        try:
            if is_fresh:
                g.values.append(_first_input(g))
            with np.errstate(all="ignore"):
                y = step(g, g.values[-1] if is_fresh or g.chance(0.85) else g.choice(g.values))
            need(_is_telling(y))
        except Unfit:
            del g.values[count:]
        else:
            g.values.append(y)
            return


def generate(seed: int, options: Options) -> Graph:
    """The outputs are what no node uses, and at times another value."""
    settings = _settings(seed, options.target)
    g = Grower(seed, settings.opset)
    wanted = g.randint(max(2, options.nodes - 1), options.nodes + 1)
    while len(Graph(g.values, settings).nodes()) < wanted:
        _extend(g)
    values = Graph(g.values, settings).values()
    used = {operand for x in values for operand in x.operands}
    extra = g.choices(values, k=int(g.chance(0.25)))
    return Graph([x for x in values if x not in used or x in extra], settings)


def joined(graphs: Sequence[Graph]) -> Graph:
    """Side by side, since one compile of several graphs costs less than one of each."""
    (settings,) = {graph.settings for graph in graphs}
    return Graph([x for graph in graphs for x in graph.outputs], settings)
