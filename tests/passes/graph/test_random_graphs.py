"""Seeded random graphs through the whole pipeline, against one operation at a time in NumPy.

Layout, simplification and fusion each look at neighbours, so their faults show in combinations.
"""

import os
import random
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.utils.exceptions import VerifyException

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import normal
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import shape_of
from tilewright.dialects.relax.kernels import bind
from tilewright.dialects.relax.tensor import replaced
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir.evaluate import evaluate
from tilewright.dtypes import Array

SEED = os.environ.get("TILEWRIGHT_TEST_SEED", "0")


class _Grower:
    """Adds operations on the values so far. One that does not fit raises, and is skipped."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        shape = [rng.choice([1, 2, 3, 4, 6, 9]) for _ in range(rng.choice([2, 3, 4, 4]))]
        if rng.random() < 0.5:
            shape = replaced(shape, rng.choice([0, -2 % len(shape)]), sym.var("n"))
        self.block = Block(arg_types=[relax.TensorType(relax.Tensor(tuple(shape), "float32"))])
        self.b = relax.Builder(self.block.add_op)
        self.values: list[SSAValue] = list(self.block.args)

    def weight(self, *shape: Dim) -> SSAValue:
        relax.tensor.require(not sym.variables(*shape), "a weight is static")
        seed = len(self.block.ops)
        return self.b.add_op(
            relax.ConstantOp.of(normal(*shape, seed=seed, scale=0.5), f"w{seed}")
        ).result

    def step(self) -> None:
        rng, b = self.rng, self.b
        x = self.values[-1] if rng.random() < 0.7 else rng.choice(self.values)
        shape, other = shape_of(x), rng.choice(self.values)
        rank, axis = len(shape), rng.randrange(len(shape))
        dim, binary = shape[axis], rng.choice(["add", "mul", "sub", "max"])
        thin = [n if isinstance(n, int) and rng.random() < 0.4 else 1 for n in shape][
            rng.randrange(rank) :
        ]
        window = {"strides": [rng.choice([1, 1, 2])] * (rank - 2), "dilations": [1] * (rank - 2)}
        size = rng.choice([1, 3])
        window["pads"] = [size // 2] * 2 * (rank - 2)

        def amounts(amount: Dim, others: int = 0) -> tuple[Dim, ...]:
            return replaced([others] * rank, axis, amount)

        def conv() -> SSAValue:
            relax.tensor.require(rank > 2 and isinstance(shape[1], int), "needs channels")
            groups = rng.choice([1, 1, shape[1]])
            w = self.weight(
                groups * rng.choice([1, 2, 3]), shape[1] // groups, *[size] * (rank - 2)
            )
            return b.emit(relax.ConvOp, x, w, groups=groups, **window)

        def split() -> SSAValue:
            factor = rng.choice([1, 2, 3])
            rest = sym.exact_quotient(dim, factor)
            relax.tensor.require(rest is not None and rank < 5, "does not divide")
            return b.reshape(x, (*shape[:axis], *rng.sample([rest, factor], 2), *shape[axis + 1 :]))

        steps: list[Callable[[], SSAValue]] = [
            lambda: b.apply(rng.choice(["relu", "tanh", "neg", "sigmoid"]), x),
            *[lambda: b.apply(binary, x, other)] * 2,
            *[lambda: b.apply(binary, *rng.sample([x, self.weight(*thin)], 2))] * 2,
            *[lambda: b.transpose(x, rng.sample(range(rank), rank))] * 2,
            *[conv] * 2,
            split,
            lambda: b.reshape(
                x, (*shape[:axis], sym.product(shape[axis : axis + 2]), *shape[axis + 2 :])
            ),
            lambda: b.slice(x, axis, dim // 2, dim - dim // 2),
            lambda: b.emit(
                relax.SliceOp, x, starts=amounts(dim - 1), steps=amounts(-1, 1), shape=shape
            ),
            lambda: b.emit(relax.ConcatOp, x, other, axis=axis),
            lambda: b.emit(
                relax.PadOp,
                x,
                b.scalar(rng.choice([0, 0, 2]), "float32"),
                before=amounts(1),
                after=amounts(size - 1),
            ),
            lambda: b.emit(relax.BroadcastToOp, x, shape=[3 if n == 1 else n for n in shape]),
            lambda: b.emit(
                relax.ReduceOp, x, axes=[axis], combiner=rng.choice(["mean", "max", "add"])
            ),
            lambda: b.emit(relax.SoftmaxOp, x, axis=axis),
            lambda: b.emit(relax.LayerNormOp, x, axes=[axis], epsilon=0.5),
            lambda: b.emit(
                relax.PoolOp,
                x,
                size=[size] * (rank - 2),
                combiner=rng.choice(["max", "add"]),
                **window,
            ),
            lambda: b.emit(relax.MatmulOp, x, self.weight(shape[-1], rng.choice([1, 4, 9]))),
            lambda: b.emit(relax.MatmulOp, x, other),
            lambda: b.emit(
                relax.TakeOp,
                x,
                b.add_op(relax.ConstantOp.of(np.array(rng.choice([[-1], [0, -1, 0]])))).result,
                axis=axis,
            ),
        ]
        with suppress(VerifyException):
            self.values.append(rng.choice(steps)())


def random_module(rng: random.Random) -> ModuleOp:
    grower = _Grower(rng)
    while len(grower.values) < 12:
        grower.step()
    unused = [x for x in dict.fromkeys(grower.values) if not x.uses]
    grower.block.add_op(relax.ReturnOp.make([*unused, rng.choice(grower.values)]))
    return ModuleOp([relax.FuncOp.make(regions=[Region(grower.block)], sym_name="main")])


def _interpret(block: Block, x: Array, n: int) -> list[Array]:
    arrays: dict[SSAValue, Array] = {block.args[0]: x}
    *ops, end = block.ops
    for op in ops:
        if isinstance(op, relax.ConstantOp):
            arrays[op.result] = op.array
        else:
            kernel = bind(relax.definition_of(op), {"n": n})
            (arrays[op.result],) = evaluate(kernel, [arrays[value] for value in op.operands])
    return [arrays[value] for value in end.operands]


@pytest.mark.parametrize("turn", range(12))
def test_a_random_graph_keeps_its_meaning(turn: int) -> None:
    module = random_module(random.Random(f"{SEED} {turn}"))
    block, lib = module.body.block.first_op.body.block, tw.compile(module)
    for n in (1, 2, 11):
        x = guarded(normal(*(sym.substitute(dim, {"n": n}) for dim in shape_of(block.args[0]))))
        for got, want in zip(lib.run({"input0": x}), _interpret(block, x, n), strict=True):
            tolerance = 1e-4 * np.abs(want).max(initial=1)
            np.testing.assert_allclose(got, want, 0, tolerance, err_msg=str(module), strict=True)
