"""Builds one random graph a node at a time, and evaluates each node as it is added."""

import math
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper

from tests.differential import oracle
from tests.differential.graph import FEEDS, Dim, Value, dim_of, sizes_of
from tests.differential.oracle import need
from tests.differential.rounding import error_of, largest
from tilewright import dtypes
from tilewright.dtypes import Array

_MAX_ELEMENTS = 60_000
_MAX_MAGNITUDE = 2_000
# Monotonic step functions, where a rounding error in the first operand can change the answer.
_STEPPED = {
    *("Floor", "Ceil", "Round", "Sign", "QuantizeLinear"),
    *("Greater", "GreaterOrEqual", "Less", "LessOrEqual"),
}


def elements(shape: Sequence[Dim]) -> int:
    return max(math.prod(sizes_of(dim)[feed] for dim in shape) for feed in range(FEEDS))


def product(dims: Sequence[Dim]) -> Dim:
    return dim_of(math.prod(sizes_of(dim)[feed] for dim in dims) for feed in range(FEEDS))


def finite(*values: Value) -> bool:
    return all(np.isfinite(array).all() for x in values for array in x.arrays)


def filled(*values: Value) -> bool:
    return all(array.size for x in values for array in x.arrays)


class Grower(random.Random):
    """`g("Add", x, y)` adds a node and returns its result, or raises `Unfit`."""

    def __init__(self, seed: int, opset: int) -> None:
        super().__init__(seed)
        self.opset, self._prefix, self._count = opset, f"s{seed}_", 0
        self.numbers = np.random.default_rng(seed)
        self.values: list[Value] = []
        """The inputs and results that later steps may use."""
        self._coarse = self.chance(0.5)
        """Multiples of 1/4 bring ties, zeros, exact sums and weights that fit a narrower type."""
        self._specials = self.choice([[], [np.nan], [np.nan], [np.nan, np.inf, -np.inf]])

    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def size(self) -> int:
        return self.choice([1, 1, 2, 2, 3, 3, 4, 4, 5, 6, 7, 8, 8, 9, 12, 16, 17, 24, 33])

    def open_size(self) -> Dim:
        sizes = [self.choice([2, 3, 5, 8]), self.choice([0, 1, 1]), self.choice([7, 9, 16, 19, 35])]
        return tuple(self.sample(sizes, FEEDS))

    def array(self, shape: Sequence[int], dtype: str, scale: float = 1.0) -> Array:
        if dtype == "bool":
            return np.asarray(self.numbers.random(shape) < 0.6)
        if "int" in dtype:
            info = np.iinfo(dtype)
            low, high = (info.min, info.max) if info.bits == 8 else (max(info.min, -9), 9)
            return np.asarray(self.numbers.integers(low, high, shape, dtype, endpoint=True))
        values = self.numbers.standard_normal(shape)
        if self._coarse:
            values, scale = np.round(values * 4) / 4, 2 ** round(math.log2(scale))
        return np.asarray(values * scale).astype(dtypes.to_numpy(dtype))

    def given(self, arrays: Sequence[Array]) -> Value:
        """An input with these values."""
        return Value(self.name(), [np.asarray(x) for x in arrays], tied=self.chance(0.85))

    def input(self, shape: Sequence[Dim], dtype: str, scale: float = 1.0) -> Value:
        need(elements(shape) <= _MAX_ELEMENTS)
        shapes = ([sizes_of(dim)[feed] for dim in shape] for feed in range(FEEDS))
        x = self.given([self.array(sizes, dtype, scale) for sizes in shapes])
        if x.is_float and (last := x.arrays[-1]).size:
            for special in self._specials:
                last.flat[self.randrange(last.size)] = special
        return x

    def constant(self, value: Any, dtype: str | None = None) -> Value:
        array = np.asarray(value, dtype and dtypes.to_numpy(dtype))
        return Value(self.name(), [array] * FEEDS, constant=True)

    def weight(self, shape: Sequence[Dim], dtype: str, scale: float = 1.0) -> Value:
        """Most often a constant, which an open shape rules out."""
        need(elements(shape) <= _MAX_ELEMENTS)
        if all(isinstance(dim, int) for dim in shape) and self.chance(0.85):
            return self.constant(self.array(shape, dtype, scale))
        return self.input(shape, dtype, scale)

    def integers(self, values: Sequence[Dim]) -> Value:
        """A shape-like operand: a constant, taken from another value's shape, or an input."""
        arrays = [np.array([sizes_of(x)[feed] for x in values], "int64") for feed in range(FEEDS)]
        sources = {dim: (x, axis) for x in self.values for axis, dim in enumerate(x.shape)}
        opened = [x for x in values if not isinstance(x, int)]
        if self.chance(0.08) or not all(dim in sources for dim in opened):
            return self.given(arrays)
        if not opened:
            return self.constant(arrays[0])

        def part(dim: Dim) -> Value:
            if isinstance(dim, int):
                return self.constant([dim])
            x, axis = sources[dim]
            return self("Gather", self("Shape", x), self.constant([axis]))

        return self("Concat", *map(part, values), axis=0)

    def axis(self, x: Value) -> int:
        need(x.rank)
        return self.randrange(-x.rank, x.rank)

    def partner(self, x: Value, dtype: str | None = None) -> Value:
        """Something that broadcasts with `x`: an earlier value if possible, or else a new one."""

        def fits(y: Value) -> bool:
            pairs = zip(reversed(x.shape), reversed(y.shape))
            sizes = (pair for a, b in pairs for pair in zip(sizes_of(a), sizes_of(b)))
            return y.dtype == dtype and all(a == b or 1 in (a, b) for a, b in sizes)

        def thinned(dim: Dim) -> Dim:
            if dim == 1 and self.chance(0.2):
                return self.size()
            if self.chance(0.05):  # An open dimension that only sometimes broadcasts.
                return dim_of(self.choice([1, size]) for size in sizes_of(dim))
            return self.choice([1, dim])

        dtype = dtype or x.dtype
        earlier = [y for y in self.values if fits(y) and (y is not x or self.chance(0.2))]
        if earlier and self.chance(0.65):
            return self.choice(earlier)
        if self.chance(0.25):
            return self.constant(self.choice([0, 1, 1, 2, 3]), dtype)
        if self.chance(0.25):
            return self.input(x.shape, dtype)
        return self.weight([*map(thinned, x.shape)][self.randint(0, x.rank) :], dtype)

    def with_axes(self, op: str, x: Value, axes: Sequence[int], since: int, **attributes: Any):
        """For the operators whose `axes` became an input at opset `since`."""
        if self.opset >= since:
            return self(op, x, self.constant(axes, "int64"), **attributes)
        return self(op, x, axes=axes, **attributes)

    def __call__(
        self,
        op: str,
        *inputs: Value | float | None,
        results: int = 1,
        captures: Sequence[Value] = (),
        **attributes: Any,
    ) -> Any:
        """A number is a constant of the first value's type. Subgraphs may use `captures`."""
        dtype = next(x.dtype for x in inputs if isinstance(x, Value))
        slots = [self.constant(x, dtype) if isinstance(x, int | float) else x for x in inputs]
        operands = [*(x for x in slots if x is not None), *captures]
        names = [self.name() for _ in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in slots], names, names[0])
        node.attribute.extend(helper.make_attribute(*item) for item in attributes.items())
        feeds = [{x.name: x.arrays[feed] for x in operands} for feed in range(FEEDS)]
        evaluate = oracle.evaluator(node, feeds[0], self.opset)
        values: list[Value] = []
        for name, arrays in zip(names, zip(*map(evaluate, feeds)), strict=True):
            need(len({x.ndim for x in arrays}) == 1 and arrays[0].ndim <= 6)
            need(max(x.size for x in arrays) <= _MAX_ELEMENTS)
            errors = [error_of(op, operands, feed, x) for feed, x in enumerate(arrays)]
            values.append(y := Value(name, arrays, errors, node, operands))
            need(not y.is_float or max(map(largest, arrays)) <= _MAX_MAGNITUDE)
        if op in _STEPPED or (op == "Cast" and not values[0].is_float):
            _need_a_margin(evaluate, feeds, operands, values[0])
            values[0].errors = [0.0] * FEEDS
        return values[0] if results == 1 else values


def _need_a_margin(
    evaluate: oracle.Evaluate, feeds: Sequence[dict[str, Array]], operands: list[Value], y: Value
) -> None:
    x = operands[0]
    for feed, want in enumerate(y.arrays):
        if error := sum(operand.errors[feed] for operand in operands):
            need(x not in operands[1:])
            for shift in (-error, error):
                moved = np.asarray(x.arrays[feed] + shift).astype(x.arrays[feed].dtype)
                (got,) = evaluate(feeds[feed] | {x.name: moved})
                need(np.array_equal(got.astype(float), want.astype(float), equal_nan=True))
