"""Spoils one element of an input, and finds the outputs that the graph does not connect to it."""

import random
from collections.abc import Iterator
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from tests.differential import oracle
from tests.differential.graph import Graph, Value
from tilewright.dtypes import Array

FEED = 0
"""It holds no NaN or infinity of its own."""


@dataclass(frozen=True)
class Poisoning:
    description: str
    inputs: list[Array]
    untouched: dict[Value, Array]
    """For an output, which of its elements must still be right."""


def _evaluate(graph: Graph, source: Value, array: Array) -> dict[Value, Array | None]:
    """The values that depend on `source`. None stands for one that has no single right answer."""
    new: dict[Value, Array | None] = {source: array}
    for x in graph.values():
        if x.node is None or new.keys().isdisjoint(x.operands):
            continue
        feed = {y.name: new.get(y, y.arrays[FEED]) for y in x.operands}
        new[x] = None
        # What NaN or a huge number becomes as an integer is left open.
        if x.is_float and all(operand is not None for operand in feed.values()):
            try:
                results = oracle.evaluator(x.node, feed, graph.settings.opset)(feed)
            except oracle.Unfit:
                continue
            result = results[list(x.node.output).index(x.name)]
            new[x] = result if result.shape == x.arrays[FEED].shape else None
    return new


def _spoiled(x: Value, place: int, poison: float) -> Array:
    array = x.arrays[FEED].copy()
    array.flat[place] = poison
    return array


def poisonings(graph: Graph) -> Iterator[Poisoning]:
    """An output is untouched if it stays the same under NaN and a large value of either sign."""
    for x in (x for x in graph.inputs() if x.is_float and x.arrays[FEED].size > 1):
        rng, largest = random.Random(x.name), float(ml_dtypes.finfo(x.arrays[FEED].dtype).max)
        large = rng.choice([np.inf, largest, min(1e20, largest), min(1e6, largest)])
        place, poisons = rng.randrange(x.arrays[FEED].size), (np.nan, large, -large)
        with np.errstate(all="ignore"):
            runs = [_evaluate(graph, x, _spoiled(x, place, poison)) for poison in poisons]
        untouched = {
            y: np.logical_and.reduce([run[y] == y.arrays[FEED] for run in runs])
            for y in graph.outputs
            if all(run.get(y) is not None for run in runs)
        }
        for poison, run in zip(poisons, runs) if any(map(np.any, untouched.values())) else ():
            inputs = [run[x] if y is x else y.arrays[FEED] for y in graph.inputs()]
            yield Poisoning(f"with {poison} at element {place} of {x.name}", inputs, untouched)
