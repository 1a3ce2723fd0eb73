"""Appending in place, with kernels that read the spare room's neighbours in many ways."""

import numpy as np
import pytest

import tilewright as tw
from tests import stateful
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime.execution.test_state import spare_positions_hold_nans  # noqa: F401
from tests.stateful import Stateful, empty, parsed


def test_a_loop_appends_to_a_tensor_that_is_no_state():
    case = stateful.looping()
    lib = tw.compile(case.model)
    assert "old_room" in tw.VirtualMachine(lib).as_text()
    for turns, held in [(0, 2), (1, 0), (9, 1), (3, 40)]:
        feeds = {"turns": np.array(turns), "x": normal(2, 1, 3) / 8, "rows": normal(2, held, 3) / 8}
        assert_close(lib.run(feeds), reference(case.model, feeds))


def test_a_loop_appends_in_place_although_namesakes_may_differ():
    model = parsed("""
        m (int64 turns, float[b, t, 3] past, float[b, 1, 3] x, float[b, 1, 1] mask)
            => (float[] all, float[] rows, float[] listed) {
            none = SequenceEmpty()
            all, list, rows = Loop(turns, , past, none) <body = turn (
                int64 i, bool go, float[?, ?, 3] p, seq(float[?, ?, 3]) s
            ) => (bool on, float[?, ?, 3] q, seq(float[?, ?, 3]) more, float[?, ?, 3] row) {
                on = Identity(go)  row = Mul(x, mask)  q = Concat<axis = 1>(p, row)
                more = SequenceInsert(s, x)
            }>
            listed = ConcatFromSequence<axis = 1>(list)
        }""")
    lib = tw.compile(model, equal_by_name=False)
    assert "old_room" in tw.VirtualMachine(lib).as_text()
    for past, x, mask in [((2, 4), 2, 2), ((2, 0), 2, 2), ((5, 0), 2, 2), ((2, 3), 1, 2)]:
        feeds = {"past": normal(*past, 3), "x": normal(x, 1, 3), "mask": normal(mask, 1, 1)}
        feeds["turns"] = np.array(3)
        assert_close(lib.run(feeds), reference(model, feeds))


def test_nested_loops_and_a_branch_that_starts_again():
    model = parsed("""
        nested (int64 turns, float[3, 1] x) => (float[] all)
        <bool yes = {1}, int64 two = {2}, int64[1] axis = {1}> {
            all = Loop(turns, yes, x) <body = outer (int64 i, bool go, float[3, ?] a)
                    => (bool again, float[] c) {
                again = Identity(go)  third = Equal(i, two)
                b = Loop(i, yes, a) <body = inner (int64 j, bool on, float[3, ?] p)
                        => (bool still, float[] q) {
                    still = Identity(on)  s = ReduceMax(p, axis)  t = Cos(s)
                    q = Concat <axis = 1> (p, t) }>
                c = If(third) <then_branch = afresh () => (float[] d) { d = ReduceSum(b, axis) },
                    else_branch = more () => (float[] e) { e = Concat <axis = 1> (b, x) }> }> }""")
    lib = tw.compile(model)
    assert "old_room" in tw.VirtualMachine(lib).as_text()
    for turns in (2, 3, 6):
        feeds = {"turns": np.array(turns), "x": normal(3, 1)}
        assert_close(lib.run(feeds), reference(model, feeds))


READERS = {
    "convolution": [node("Conv", "all w", "y", pads=[1, 1])],
    "product over it": [node("Transpose", "all", "t", perm=[0, 2, 1]),
                        node("MatMul", "all t", "y")],
    "product along it": [node("MatMul", "m all", "y")],
    "softmax": [node("Softmax", "all", "y")],
    "gather from the end": [node("Gather", "all last", "y", axis=2)],
    "the past too": [node("ReduceL2", "old", "a"), node("Mul", "all a", "y")],
}  # fmt: skip


@pytest.mark.slow
@pytest.mark.parametrize("reader", READERS)
def test_readers_never_see_the_spare_positions(reader):
    weights = {"w": normal(5, 20, 3), "m": normal(20, 20), "last": np.array([-1, 0])}
    nodes = [node("MatMul", "m x", "new"), node("Concat", "old x new", "all", axis=2)]
    inputs = {"x": (2, 20, "n"), "old": (2, 20, "past")}
    model = make_model(nodes + READERS[reader], inputs, weights, ["y", "all"])
    steps = [{"x": normal(2, 20, n) / 4} for n in (1, 2, 37)]
    lib, case = (
        tw.compile(model, states={"old": "all"}),
        Stateful(model, {"old": "all"}, steps, {"old": empty(2, 20, 0)}),
    )
    assert lib.states[0].in_place
    state = lib.new_state()
    case.check(lambda feeds: lib.run(feeds, state=state), state)
