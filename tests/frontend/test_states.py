"""Declaring states."""

import numpy as np
import pytest

import tilewright as tw
from tests import stateful
from tests.models import normal
from tests.stateful import Stateful, empty, parsed


def test_the_cache_tells_states_apart():
    case = stateful.window()
    assert tw.compile(case.model, states=case.states).states
    assert not tw.compile(case.model).states


def test_an_output_fixes_an_open_dimension_and_a_star_matches():
    model = parsed("""
        prepend (float[b, n, 4] x, float[b, past, depth] past_0) => (float[] present_0) {
            present_0 = Concat <axis = 1> (x, past_0) }""")
    lib = tw.compile(model, states={"past_*": "present_*"})
    assert [(x.name, x.shape, x.axis) for x in lib.states] == [("past_0", ("b", "past", 4), 1)]
    steps = [{"x": normal(2, n, 4)} for n in (2, 3)]
    case, state = (
        Stateful(model, {"past_0": "present_0"}, steps, {"past_0": empty(2, 0, 4)}),
        lib.new_state(),
    )
    case.check(lambda feeds: lib.run(feeds, state=state), state)


def test_float16_grows_in_place_and_through_a_view():
    model = parsed("""
        halves (float16[2, 3, n, 4] x, float16[2, 3, past, 4] old) => (float16[] y, float16[] all)
        <int64[3] flat = {6, -1, 4}> {
            k = Sin(x)  all = Concat <axis = 2> (old, k)  rows = Reshape(all, flat)
            t = Transpose <perm = [0, 2, 1]> (rows)  y = MatMul(t, rows) }""")
    lib = tw.compile(model, states={"old": "all"})
    assert lib.states[0].in_place
    state, x = lib.new_state(), normal(2, 3, 7, 4).astype(np.float16)
    for part in np.split(x, [3, 4], axis=2):
        [y] = lib.run({"x": part}, state=state)
    rows = np.sin(x.astype(np.float64)).reshape(6, 7, 4)
    np.testing.assert_allclose(state["old"].reshape(6, 7, 4), rows, atol=1e-3)
    np.testing.assert_allclose(y, rows.transpose(0, 2, 1) @ rows, atol=1e-2)


@pytest.mark.parametrize("flag", ["use_cache_branch", "flush"])
def test_an_empty_constant_keeps_the_state_only_in_a_merged_decoder(flag):
    model = parsed(
        """
        merged (float[b, n] x, bool[1] FLAG, float[c, m] cross) => (float[] next) {
            next = If(FLAG) <else_branch = first () => (float[] made) { made = Neg(x) },
                then_branch = other () => (float[] none) {
                    none = Constant <value = float[0, 1] {}> () }>
        }""".replace("FLAG", flag)
    )
    lib = tw.compile(model, states={"cross": "next"})
    state = lib.new_state()
    for seed, later in enumerate([False, True, True]):
        lib.run({"x": normal(2, 3, seed=seed), flag: np.array([later])}, state=state)
        want = empty(0, 1) if later and flag == "flush" else -normal(2, 3)
        np.testing.assert_array_equal(state["cross"], want, strict=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"states": ["h"]}, "must map input names to output names"),
        ({"states": {"hh": "next"}}, "input 'hh', but there is none; did you mean 'h'"),
        ({"states": {"h": "nxt"}}, "output 'nxt', but there is none; did you mean 'next'"),
        ({"states": {"h": "more"}}, "cannot be one state"),
        ({"states": {"h": "next"}, "keep_params_as_input": True}, "without keep_params_as_input"),
    ],
)
def test_mistakes(options, message):
    with pytest.raises(tw.Error, match=message):
        tw.compile(stateful.recurrent().model, **options)
