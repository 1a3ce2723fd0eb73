"""Seeded random workloads of awkward sizes, each as relax operations and as NumPy in float64."""

import itertools
import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from tests.models import normal
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dtypes import Array

SMALL = (1, 2, 3, 5)
AWKWARD = (1, 2, 3, 5, 7, 8, 9, 13, 15, 16, 17, 23, 31, 33, 47, 49, 64, 67)
DEEP = (2053, 4099)


@dataclass(frozen=True)
class Workload:
    shapes: Sequence[Sequence[Dim]]
    build: Callable[..., SSAValue]
    reference: Callable[..., Array]
    constant: bool = False
    """Whether the second operand is a weight."""


class Sizes(random.Random):
    """Draws dimensions. An open one is a fresh symbol, whose values are drawn for each run."""

    def __init__(self, seed: str) -> None:
        super().__init__(seed)
        self.symbolic = False
        self.symbols: dict[str, Sequence[int]] = {}

    def dim(self, choices: Sequence[int] = AWKWARD, empty: bool = True) -> Dim:
        if not self.symbolic or self.random() < 0.25:
            return 0 if empty and self.random() < 0.02 else self.choice(choices)
        name = f"d{len(self.symbols)}"
        self.symbols[name] = (*[0] * empty, *choices, *choices)
        return sym.var(name)

    def flip(self) -> bool:
        return self.random() < 0.5

    def operand_dim(self, constant: bool, choices: Sequence[int] = AWKWARD) -> Dim:
        return self.choice(choices) if constant else self.dim(choices)


def _with_epilogue(s: Sizes, w: Workload) -> Workload:
    if s.flip():
        return w
    return Workload(
        w.shapes,
        lambda b, *xs: b.apply("relu", b.apply("add", w.build(b, *xs), 0.5)),
        lambda *xs: np.maximum(w.reference(*xs) + 0.5, 0),
        w.constant,
    )


def matmul(s: Sizes, depths: Sequence[int] = AWKWARD) -> Workload:
    constant = s.flip()
    m = s.dim((*AWKWARD, 131, 401))
    k, n = s.operand_dim(constant, depths), s.operand_dim(constant, (*AWKWARD, 129))
    plain = Workload(
        [(m, k), (k, n)], lambda b, *xs: b.emit(relax.MatmulOp, *xs), np.matmul, constant
    )
    return _with_epilogue(s, plain)


def batched_matmul(s: Sizes) -> Workload:
    p, q, m, k, n = s.dim(SMALL), s.dim(SMALL), s.dim(), s.dim(), s.dim()
    left, right = s.choice([((p, q), (p, q)), ((p, 1), (q,)), ((p, q), ()), ((), (q,))])
    perm = (*range(len(right)), len(right) + 1, len(right)) if s.flip() else range(len(right) + 2)
    plain = Workload(
        [(*left, m, k), [(*right, k, n)[axis] for axis in perm]],
        lambda b, x, y: b.emit(relax.MatmulOp, x, b.transpose(y, perm)),
        lambda x, y: x @ y.transpose(perm),
    )
    return _with_epilogue(s, plain)


def _window(s: Sizes) -> tuple[list[int], list[Dim], dict[str, list[int]]]:
    """A window's size, spatial extents that hold it, and its options."""
    rank = s.choice([1, 2, 2, 2])
    size = [s.choice([1, 2, 3, 3, 5]) for _ in range(rank)]
    options = {
        "strides": [s.choice([1, 1, 2]) for _ in size],
        "dilations": [s.choice([1, 1, 1, 2]) for _ in size],
        "pads": [s.randrange(k) for k in size * 2],
    }
    if s.random() < 0.25:  # The commonest window, which has algorithms of its own.
        size, options = [3, 3], {"strides": [1, 1], "dilations": [1, 1], "pads": [1] * 4}
    reach = [(k - 1) * d for k, d in zip(size, options["dilations"])]
    return size, [s.dim(AWKWARD[:11], empty=False) + r for r in reach], options


def _taps(x: Array, size: Sequence[int], fill: float, options: dict[str, list[int]]) -> Array:
    """[batch, channel, *output, *window]"""
    rank, pads = len(size), options["pads"]
    x = np.pad(x, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:])], constant_values=fill)
    reach = [(k - 1) * d + 1 for k, d in zip(size, options["dilations"])]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, tuple(range(2, 2 + rank)))
    return windows[..., *(slice(None, None, n) for n in options["strides"] + options["dilations"])]


def convolution(s: Sizes, kind: str = "dense") -> Workload:
    size, spatial, options = _window(s)
    groups, depth, filters = {
        "dense": (1, s.choice(AWKWARD), s.choice(AWKWARD)),
        "grouped": (s.choice([2, 3]), s.choice(AWKWARD[1:9]), s.choice(AWKWARD[:11])),
        "depthwise": (s.choice(AWKWARD), 1, s.choice([1, 1, 2])),
    }[kind]

    def reference(x: Array, w: Array) -> Array:
        taps = _taps(x, size, 0, options)
        places = taps.shape[2 : 2 + len(size)]
        taps = taps.reshape(len(x), groups, depth, math.prod(places), math.prod(size))
        y = np.einsum(
            "ngcpt,gfct->ngfp", taps, w.reshape(groups, filters, depth, -1), optimize=True
        )
        return y.reshape(len(x), groups * filters, *places)

    plain = Workload(
        [(s.dim(SMALL[:3]), groups * depth, *spatial), (groups * filters, depth, *size)],
        lambda b, x, w: b.emit(relax.ConvOp, x, w, groups=groups, **options),
        reference,
        constant=s.random() < 0.8,
    )
    return _with_epilogue(s, plain)


def pooling(s: Sizes) -> Workload:
    size, spatial, options = _window(s)
    combiner, fill, function = s.choice([("max", -np.inf, np.max), ("add", 0, np.sum)])
    plain = Workload(
        [(s.dim(SMALL[:3]), s.dim(), *spatial)],
        lambda b, x: b.emit(relax.PoolOp, x, size=size, combiner=combiner, **options),
        lambda x: function(_taps(x, size, fill, options), tuple(range(-len(size), 0))),
    )
    return _with_epilogue(s, plain)


def _shape_and_axes(s: Sizes, empty: bool = True) -> tuple[list[Dim], tuple[int, ...]]:
    rank = s.randint(1, 3)
    shape = [
        s.dim(AWKWARD + (DEEP if rank == 1 else (257,) * (n == 1)), empty) for n in range(rank)
    ]
    return shape, tuple(sorted(s.sample(range(rank), s.randint(1, rank))))


def reduction(s: Sizes) -> Workload:
    combiner = s.choice(["add", "max", "min", "mean"])
    shape, axes = _shape_and_axes(s, empty=combiner != "mean")
    function = {
        "add": np.sum,
        "max": partial(np.max, initial=-np.inf),
        "min": partial(np.min, initial=np.inf),
        "mean": np.mean,
    }[combiner]
    plain = Workload(
        [shape],
        lambda b, x: b.emit(relax.ReduceOp, x, axes=axes, combiner=combiner),
        lambda x: function(x, axes, keepdims=True),
    )
    return _with_epilogue(s, plain)


def _softmax(x: Array, axis: int) -> Array:
    power = np.exp(x - x.max(axis, keepdims=True, initial=-np.inf))
    return power / power.sum(axis, keepdims=True)


def softmax(s: Sizes) -> Workload:
    shape, axes = _shape_and_axes(s)
    return Workload(
        [shape],
        lambda b, x: b.emit(relax.SoftmaxOp, x, axis=axes[-1]),
        lambda x: _softmax(x, axes[-1]),
    )


def norm(s: Sizes) -> Workload:
    shape, axes = _shape_and_axes(s, empty=False)
    kind = s.choice([relax.LayerNormOp, relax.RmsNormOp])

    def reference(x: Array, scale: Array) -> Array:
        x = x - x.mean(axes, keepdims=True) if kind is relax.LayerNormOp else x
        return x / np.sqrt((x * x).mean(axes, keepdims=True) + 0.125) * scale

    return Workload(
        [shape, shape[-1:]],
        lambda b, x, scale: b.apply("mul", b.emit(kind, x, axes=axes, epsilon=0.125), scale),
        reference,
    )


def transpose(s: Sizes) -> Workload:
    shape = [*(s.dim(SMALL) for _ in range(s.randrange(3))), s.dim(), s.dim()]
    perm = s.choice(list(itertools.permutations(range(len(shape))))[1:])
    plain = Workload([shape], lambda b, x: b.transpose(x, perm), lambda x: x.transpose(perm))
    return _with_epilogue(s, plain)


def elementwise(s: Sizes) -> Workload:
    shape, _ = _shape_and_axes(s)
    others = [[dim if s.flip() else 1 for dim in shape] for _ in range(2)]
    return Workload(
        [shape, *others],
        lambda b, x, y, z: b.apply("add", b.apply("mul", b.apply("tanh", x), y), z),
        lambda x, y, z: np.tanh(x) * y + z,
    )


def movement(s: Sizes) -> Workload:
    rows, left, right = s.dim(), s.dim(), s.dim()
    before, after, step = s.randrange(3), s.randrange(10), s.choice([1, 2, 3, -1])

    def build(b: relax.Builder, x: SSAValue, y: SSAValue) -> SSAValue:
        joined, fill = b.emit(relax.ConcatOp, x, y, axis=1), b.scalar(2, "float32")
        padded = b.emit(relax.PadOp, joined, fill, before=(1, before), after=(0, after))
        height, width = relax.shape_of(padded)
        starts, shape = (0, 0 if step > 0 else width - 1), (height, sym.ceildiv(width, abs(step)))
        return b.emit(relax.SliceOp, padded, starts=starts, steps=(1, step), shape=shape)

    return Workload(
        [(rows, left), (rows, right)],
        build,
        lambda *xs: np.pad(np.hstack(xs), [(1, 0), (before, after)], constant_values=2)[:, ::step],
    )


def attention(s: Sizes) -> Workload:
    batch, heads, queries, keys = s.dim(SMALL), s.choice(SMALL), s.dim(), s.dim((1, 7, 95, 97, 200))
    depth, width = (s.choice(AWKWARD[:11]) for _ in range(2))
    mask = (batch if s.flip() else 1, 1, keys, queries if s.flip() else 1)

    def reference(q: Array, k: Array, v: Array, mask: Array) -> Array:
        scores = np.einsum("bqhd,bkhd->bhkq", q, k) * 0.25 + mask
        return np.einsum("bhkq,bkhd->bqhd", _softmax(scores, 2), v)

    operands = ((queries, depth), (keys, depth), (keys, width))
    return Workload(
        [*((batch, length, heads, last) for length, last in operands), mask],
        lambda b, *xs: b.emit(relax.AttentionOp, *xs, scale=0.25),
        reference,
    )


FAMILIES: dict[str, Callable[[Sizes], Workload]] = {
    "deep_matmul": partial(matmul, depths=DEEP),
    "grouped": partial(convolution, kind="grouped"),
    "depthwise": partial(convolution, kind="depthwise"),
    **{f.__name__: f for f in (matmul, batched_matmul, convolution, pooling, reduction, softmax)},
    **{f.__name__: f for f in (norm, transpose, elementwise, movement, attention)},
}


def operands_of(w: Workload, sizes: dict[str, int]) -> list[Array]:
    shapes = ([sym.substitute(dim, sizes) for dim in shape] for shape in w.shapes)
    return [normal(*shape, seed=n) for n, shape in enumerate(shapes)]


def module_of(workloads: Sequence[Workload]) -> ModuleOp:
    """One function with a result for each workload. Its first argument binds every dimension."""
    dims = sorted(sym.variables(*(dim for w in workloads for shape in w.shapes for dim in shape)))
    block, results = Block(), []
    b = relax.Builder(block.add_op)

    def argument(shape: Sequence[Dim]) -> SSAValue:
        kind = relax.TensorType(relax.Tensor(tuple(shape), "float32"))
        return block.insert_arg(kind, len(block.args))

    argument([0, *map(sym.var, dims)])
    for index, w in enumerate(workloads):
        operands = [
            b.add_op(relax.ConstantOp.of(normal(*shape, seed=n), f"w{index}")).result
            if w.constant and n == 1
            else argument(shape)
            for n, shape in enumerate(w.shapes)
        ]
        results.append(w.build(b, *operands))
    b.add_op(relax.ReturnOp.make(results))
    return ModuleOp([relax.FuncOp.make(regions=[Region(block)], sym_name="main")])
