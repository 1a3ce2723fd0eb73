"""Whatever the primitives accept must compute the same, and what they refuse says why."""

import os
import random
from collections.abc import Callable
from contextlib import suppress

import numpy as np
import pytest
from xdsl.dialects.builtin import ModuleOp

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import normal
from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Kernel, KernelBuilder
from tilewright.passes.schedule.primitives import Schedule
from tilewright.passes.schedule.rules import apply_rule
from tilewright.passes.schedule.stages import ScheduleError, Stage

SEED = os.environ.get("TILEWRIGHT_TEST_SEED", "0")


def _kernel(rows: Dim, columns: int, depth: Dim) -> Kernel:
    """A stencil of a doubled input, times a matrix, plus one."""

    def define(k: KernelBuilder, out: Buffer, a: Buffer, b: Buffer) -> None:
        doubled = k.compute("doubled", a.shape, lambda i, j: a[i, j] * 2)
        product = k.compute(
            "product",
            out.shape,
            lambda i, j, r: (doubled[i, r] - doubled[i + 1, r]) * b[r, j],
            over=[depth],
        )
        k.block(out, lambda i, j: product[i, j] + 1)

    a, b, out = (
        relax.Tensor(shape, "float32")
        for shape in ((rows + 1, depth), (depth, columns), (rows, columns))
    )
    return relax.define_kernel("kernel", [a, b], [out], define)


def _random_step(s: Schedule, rng: random.Random) -> None:
    stage = rng.choice(s.stages)
    loop, axis, factor = rng.choice(stage.loops), rng.choice(stage.axes), rng.choice([2, 3, 4, 8])
    some = rng.sample(stage.loops, min(2, len(stage.loops)))
    places = [x for reader in s.readers(stage) for x in reader.loops] or [loop]
    steps: list[Callable[[], object]] = [
        *[lambda: s.split(loop, factor)] * 3,
        *[lambda: s.reorder(*some)] * 3,
        *[lambda: s.compute_at(stage, rng.choice(places))] * 2,
        lambda: s.fuse(*some),
        lambda: s.parallel(*stage.loops[: rng.randint(1, 2)]),
        lambda: s.vectorize(stage.loops[-1]),
        lambda: s.vectorize(s.split(stage.loops[-1], factor)[1]),
        lambda: s.unroll(loop),
        lambda: s.peel(loop),
        lambda: s.compute_inline(stage),
        lambda: s.cache_write(stage),
        lambda: s.cache_read(stage, rng.choice(stage.loads), axis, factor),
        lambda: s.round_up(stage, axis, factor),
        lambda: s.accumulate_in(loop),
    ]
    rng.choice(steps)()


def _randomly_scheduled(kernel: Kernel, rng: random.Random) -> Kernel:
    def rule(s: Schedule) -> list[Stage]:
        for _ in range(rng.randint(4, 16)):
            with suppress(ScheduleError):
                _random_step(s, rng)
        return []

    while True:  # Some refusals come only when the loops are made.
        with suppress(ScheduleError):
            return apply_rule(kernel, rule)


@pytest.mark.parametrize("turn", range(25))
def test_random_schedules_keep_the_meaning(turn: int) -> None:
    rng = random.Random(f"{SEED} {turn}")
    rows, depth = (rng.choice([sym.var(name), 5, 8, 13]) for name in ("rows", "depth"))
    columns = rng.choice([3, 8, 11])
    _check(_randomly_scheduled(_kernel(rows, columns, depth), rng))


def test_an_empty_reduction_reads_nothing_wherever_its_sums_are() -> None:
    def rule(s: Schedule) -> list[Stage]:
        s.accumulate_in(_Parts(s).k)
        return []

    _check(apply_rule(_kernel(5, 3, sym.var("depth")), rule))


def test_what_is_packed_can_be_packed_again() -> None:
    def rule(s: Schedule) -> list[Stage]:
        stage = _Parts(s).product
        for width in (4, 3):
            stage = s.cache_read(stage, stage.loads[-1], stage.axes[1], width)
        return []

    _check(apply_rule(_kernel(5, 11, 8), rule))


def test_swapped_axes_and_grouped_tasks_keep_the_meaning() -> None:
    def rule(s: Schedule) -> list[Stage]:
        p = _Parts(s)
        s.swap_axes(p.doubled, *p.doubled.axes)
        s.reorder(p.column, p.row)
        s.parallel(p.column, p.row)
        s.group(p.row, 3)
        return []

    _check(apply_rule(_kernel(sym.var("rows"), 11, sym.var("depth")), rule))


def _check(kernel: Kernel) -> None:
    function = tw.build(ModuleOp([tir.write_kernel(kernel)]))["kernel"]
    for sizes in ({"rows": m, "depth": k} for m, k in [(0, 2), (2, 0), (1, 1), (16, 9), (7, 24)]):
        shapes = ([sym.substitute(dim, sizes) for dim in p.shape] for p in kernel.params)
        a, b, out = (guarded(normal(*shape, seed=n)) for n, shape in enumerate(shapes))
        function(*map(tw.from_dlpack, (a, b, out)))
        np.testing.assert_allclose(out, (a[:-1] - a[1:]) * 2 @ b + 1, atol=1e-4, err_msg=str(sizes))


class _Parts:
    def __init__(self, s: Schedule) -> None:
        self.doubled, self.product, self.out = s.stages
        self.i, self.j, self.k = self.product.loops
        self.row, self.column = self.out.loops


REFUSALS: list[tuple[str, Callable[[Schedule, _Parts], object]]] = [
    ("factors must be positive", lambda s, p: s.split(p.i, 0)),
    ("do not divide", lambda s, p: s.split(s.split(p.i, 4)[1], 3)),
    ("already unrolled", lambda s, p: (s.unroll(p.j), s.split(p.j, 2))),
    ("not in block 'product'", lambda s, p: s.reorder(p.i, p.row)),
    ("listed twice", lambda s, p: s.reorder(p.i, p.i)),
    ("keep their order", lambda s, p: s.reorder(*reversed(s.split(p.i, 2)))),
    ("a reduction is not spatial", lambda s, p: s.fuse(p.j, p.k)),
    ("already scheduled", lambda s, p: s.fuse(s.split(p.i, 2)[1], p.j)),
    ("would race", lambda s, p: (s.reorder(p.k, p.i), s.parallel(p.k))),
    ("not outermost", lambda s, p: s.parallel(p.column)),
    ("it is peeled", lambda s, p: (s.peel(p.row), s.parallel(p.row))),
    ("it is parallel", lambda s, p: (s.parallel(p.row), s.peel(p.row))),
    ("not innermost", lambda s, p: s.vectorize(p.row)),
    ("nothing bounds it", lambda s, p: (s.reorder(p.column, p.row), s.vectorize(p.row))),
    ("peel the loop around it", lambda s, p: s.unroll(s.split(p.row, 4)[1])),
    ("does not own a private buffer", lambda s, p: s.compute_at(p.out, p.i)),
    ("'product' reads it outside", lambda s, p: s.compute_at(p.doubled, p.row)),
    ("is vectorized", lambda s, p: (s.vectorize(p.column), s.compute_at(p.product, p.column))),
    ("it is a reduction", lambda s, p: s.compute_inline(p.product)),
    ("already split", lambda s, p: (s.split(p.i, 2), s.cache_write(p.product))),
    ("no such plain load", lambda s, p: s.cache_read(p.out, p.product.loads[0], p.out.axes[0], 4)),
    ("would overrun", lambda s, p: s.round_up(p.out, p.out.axes[1], 4)),
    ("past the end of 'in1'", lambda s, p: s.round_up(p.product, p.product.axes[1], 4)),
    ("is gone", lambda s, p: (s.compute_at(p.product, p.column), s.fuse(p.row, p.column))),
    ("is vectorized", lambda s, p: (s.compute_at(p.product, p.column), s.vectorize(p.column))),
    ("reads it outside", lambda s, p: (s.compute_at(p.doubled, p.i), s.cache_write(p.doubled))),
    ("a loop is outside", lambda s, p: (s.parallel(p.row), s.reorder(p.column, p.row))),
    ("share its sums", lambda s, p: (s.parallel(p.i, p.j), s.accumulate_in(p.i))),
    ("not a reduction", lambda s, p: s.accumulate_in(p.row)),
    ("not its innermost", lambda s, p: s.tensorize(p.i, p.j)),
    ("needs rows, columns", lambda s, p: s.tensorize(p.k)),
    ("2 to 4 stages", lambda s, p: s.pipeline(p.k, 5)),
    ("nothing is put in shared memory", lambda s, p: s.pipeline(p.k, 2)),
    ("not in shared memory", lambda s, p: s.swizzle(p.doubled)),
    ("an axis is reduced", lambda s, p: s.swap_axes(p.product, *p.product.axes[1:])),
    ("does not own a private buffer", lambda s, p: s.swap_axes(p.out, *p.out.axes)),
    ("not the last of some parallel", lambda s, p: (s.parallel(p.row), s.group(p.row, 2))),
    ("not a plain sum", lambda s, p: s.skip_padding(p.i)),
]


@pytest.mark.parametrize(("reason", "step"), REFUSALS, ids=[reason for reason, _ in REFUSALS])
def test_a_refusal_names_the_block_and_the_reason(reason: str, step) -> None:
    def rule(s: Schedule) -> list[Stage]:
        step(s, _Parts(s))
        return []

    with pytest.raises(ScheduleError, match=f"^cannot .*block '.*{reason}"):
        apply_rule(_kernel(sym.var("rows"), 6, 5), rule)
