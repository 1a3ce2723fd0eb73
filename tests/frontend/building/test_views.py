"""Reshapes that cost nothing, and the memory that views and outputs stand on."""

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.graphs import Graph, i64, instructions, kernels
from tests.models import assert_close, normal, reference
from tilewright.runtime.program import program


@pytest.mark.parametrize("opt_level", [0, 3])
@pytest.mark.parametrize("rows", [4, "n"])
def test_reshapes_cost_no_kernel_and_no_copy(rows, opt_level):
    g = Graph(x=(rows, 1, 6))
    y = g("Softmax", g("Reshape", g("Squeeze", "x", i64(1)), i64(-1, 2, 3)))
    # It moves only an axis of length 1, so its index map is the identity too.
    y = g("Transpose", g("Unsqueeze", y, i64(0)), perm=[1, 0, 2, 3])
    g("Flatten", g("Softmax", g("Flatten", y)), axis=0)
    lib, feed = g.compile(opt_level=opt_level), g.feed(n=4)
    assert_close(lib.run(feed), reference(g.model(), feed))
    assert len(kernels(lib)) == 2
    assert not instructions(lib, program.Copy)


def test_a_function_that_returns_a_constant_is_not_a_reshape():
    g = Graph(x=("n", 3))
    g("ConstantOfShape", g("Shape", "x"))
    g("Expand", 2.0, g("Shape", "x"))
    g("EyeLike", "x")
    g.check(g.feed(n=1), g.feed(n=4))


def test_a_reshape_of_a_constant():
    g = Graph(x=("n", "m"), shape=i64(3, 8))
    g("Reshape", normal(4, 6), i64(2, 12))
    g("Add", "x", g("Reshape", normal(4, 6), g("Shape", "x")))
    g("Reshape", normal(24), "shape")
    g.check(g.feed(n=8, m=3), g.feed(n=1, m=24))


@pytest.mark.parametrize("rows", [6, "n"])
def test_storage_lives_as_long_as_any_view_of_it(rows):
    g = Graph(x=(rows, 16))
    y = view = g("Reshape", g("Softmax", "x"), i64(-1, 4, 4))
    for axis in (1, 2, 1, 2):
        y = g("Softmax", y, axis=axis)
    g("MatMul", y, view)
    g.check(g.feed(n=6))


@pytest.mark.parametrize("rows", [2, "n"])
def test_outputs_that_are_inputs_constants_views_or_repeated(rows):
    g = Graph(x=(rows, 6))
    w, y = g.name(normal(5, 4)), g("Exp", "x")
    views = [g("Reshape", value, i64(-1)) for value in ("x", w, y)]
    head = g("Slice", g("Neg", y), i64(0), i64(1))
    g.outputs = ["x", w, *views, y, y, g("Identity", y), head, "x"]
    first, second = g.feed(n=2), {"x": normal(2, 6, seed=9)}
    lib, want = g.check(first, second), reference(g.model(), first)
    main = tw.VirtualMachine(lib, tw.cpu())["main"]

    arrays, tensors = lib.run(first), main(tw.tensor(first["x"]))
    for index, array in enumerate(arrays):
        assert not any(np.shares_memory(array, other) for other in [first["x"], *arrays[:index]])
    for array in (*lib.run(second), *(x.numpy() for x in main(tw.tensor(second["x"])))):
        array.fill(0)
    assert_close(arrays, want)
    assert_close([x.numpy() for x in tensors], want)
    assert_close(lib.run(first), want)


def test_a_later_run_leaves_outputs_of_data_dependent_size_alone():
    g = Graph(x=(8,))
    g("NonZero", g("Relu", "x"))
    lib, feed = g.compile(), g.feed()
    kept = lib.run(feed)
    lib.run({"x": -feed["x"]})
    assert_close(kept, reference(g.model(), feed))


def test_the_arena_grows_to_the_largest_size_and_no_further():
    g = Graph(x=("n", 64))
    g("ReduceSum", g("Softmax", g("Softmax", "x"), axis=0))
    lib = g.compile()

    def sweep(sizes):
        for n in sizes:
            lib.run({"x": normal(n, 64)})
        ((context, _),) = lib.runner._idle[0]
        return [(block.data, block.capacity) for block in context.storages]

    small, grown = sweep([1]), sweep(range(1, 300))
    needed = 299 * 64 * 4
    assert sum(size for _, size in small) < needed <= sum(size for _, size in grown) < 10 * needed
    assert sweep(range(299, 0, -1)) == grown
