"""States, against ONNX Runtime with its outputs fed back as inputs."""

import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np
import pytest

import tilewright as tw
from tests import stateful
from tests.models import normal
from tests.stateful import assert_holds, empty
from tilewright.runtime.execution import state as state_module
from tilewright.runtime.execution import state_memory
from tilewright.runtime.execution.state_memory import new_block
from tilewright.runtime.host.interrupts import stopped_by
from tilewright.runtime.tensors.buffers import copy_into

IN_PLACE = {
    "decoder": [True, True],
    "recurrent": [False, False],
    "window": [False],
    "merged": [True, False],
    "looping": [True],
    "grouped": [True, True],
}
PADDED = ((5, 2), (6, 3), (7, 4))
on_both = pytest.mark.parametrize(
    "target", ["llvm", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
)


@pytest.fixture(autouse=True)
def spare_positions_hold_nans(monkeypatch):
    def poisoned(size, device):
        copy_into(block := new_block(size, device), np.full(size, 0xFF, np.uint8))
        return block

    for module in (state_module, state_memory):
        monkeypatch.setattr(module, "new_block", poisoned)


@cache
def compiled(kind, target="llvm"):
    case = getattr(stateful, kind)()
    return case, tw.compile(case.model, target, states=case.states)


def running(lib, state):
    return lambda feeds: lib.run(feeds, state=state)


def assert_fails_and_changes_nothing(lib, state, feeds, error=tw.Error, match="out of range"):
    before, length = dict(state), state.length
    with pytest.raises(error, match=match):
        lib.run(feeds, state=state)
    assert (state.length, list(state)) == (length, list(before))
    for name, array in before.items():
        np.testing.assert_array_equal(state[name], array, strict=True)


@pytest.mark.parametrize("kind", IN_PLACE)
def test_runs_continue_from_the_last(kind):
    case, lib = compiled(kind)
    assert [x.in_place for x in lib.states] == IN_PLACE[kind]
    assert not {x.name for x in lib.inputs + lib.outputs} & {*case.states, *case.states.values()}
    case.check(running(lib, state := lib.new_state()), state)


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("kind", ["decoder", "merged", "looping"])
def test_on_a_gpu(kind):
    case, lib = compiled(kind, "cuda")
    assert [x.in_place for x in lib.states] == IN_PLACE[kind]
    case.check(running(lib, state := lib.new_state()), state)
    twin = state.copy()
    twin.truncate(1)
    np.testing.assert_array_equal(
        twin[name := lib.states[0].name], state[name].take([0], lib.states[0].axis)
    )


@pytest.mark.parametrize("kind", IN_PLACE)
def test_stepping_through_with_a_virtual_machine(kind):
    case, lib = compiled(kind)
    vm = tw.VirtualMachine(lib, stepping=True)

    def run(feeds):
        return [x.numpy() for x in vm["main"](*(feeds[x.name] for x in lib.inputs))]

    case.check(run, vm.get_state())


def test_appending_and_keeping_move_nothing():
    case, lib = compiled("merged")
    state = lib.new_state()
    lib.run(case.steps[0], state=state)
    addresses = state.addresses()
    for _ in range(5):
        lib.run(case.steps[1], state=state)
        assert state.addresses() == addresses


@on_both
@pytest.mark.parametrize("held", [0, 12])
def test_a_padded_batch_and_a_shared_buffer(target, held):
    """Both overwrite rows that the state has, before the failing index is found."""
    case, lib = stateful.grouped(PADDED, held), compiled("grouped", target)[1]
    state, values = lib.new_state(case.start), case.start
    for feeds in case.steps:
        assert_fails_and_changes_nothing(lib, state, feeds | {"pick": np.array([99])})
        values = case.check(running(lib, state), state, [feeds], values)


def test_a_failed_run_changes_nothing_even_if_it_was_the_first_or_made_room():
    case, lib = compiled("decoder")
    state, held = lib.new_state(), case.start
    assert_fails_and_changes_nothing(lib, state, {"x": normal(5, 2, 1, 4), "pick": np.array([9])})
    for feeds in case.steps:
        assert_fails_and_changes_nothing(lib, state, feeds | {"pick": np.array([9])})
        held = case.check(running(lib, state), state, [feeds], held)
    other_batch = case.steps[0] | {"x": normal(3, 2, 1, 4)}
    assert_fails_and_changes_nothing(lib, state, other_batch, match="input 'keys' is 2")


def test_a_stopped_loop_changes_nothing():
    def stop():
        raise KeyboardInterrupt

    case, lib = compiled("looping")
    held = case.check(running(lib, state := lib.new_state()), state, case.steps[:1])
    with stopped_by(stop):
        endless = case.steps[0] | {"turns": np.array(2**62)}
        assert_fails_and_changes_nothing(lib, state, endless, KeyboardInterrupt, None)
    case.check(running(lib, state), state, case.steps[1:], held)


@pytest.mark.parametrize(
    ("raised", "error", "message"),
    [
        (MemoryError, tw.Error, "no memory for a state"),
        (KeyboardInterrupt, KeyboardInterrupt, None),
    ],
)
def test_trouble_while_growing_changes_nothing(raised, error, message, monkeypatch):
    case, lib = compiled("decoder")
    held = case.check(running(lib, state := lib.new_state()), state, case.steps[:3])
    like, calls = state_module.Rows.like, []

    def second_fails(*arguments):
        calls.append(arguments)
        if len(calls) in (2, 4):  # The second try asks for less.
            raise raised
        return like(*arguments)

    monkeypatch.setattr(state_module.Rows, "like", second_fails)
    assert_fails_and_changes_nothing(lib, state, case.steps[3], error, message)
    calls += [None] * 4
    case.check(running(lib, state), state, case.steps[3:], held)


@pytest.mark.parametrize("kind", ["decoder", "window"])
def test_copy_truncate_and_reset(kind):
    case, lib = compiled(kind)
    held = case.check(running(lib, state := lib.new_state()), state, case.steps[:3])
    twin, restored = state.copy(), lib.new_state(dict(state))
    assert state.length == 5
    state.truncate(2)
    cut = {x.name: held[x.name].take([0, 1], x.axis) for x in lib.states}
    assert_holds(state, cut)
    for each, values in ((state, cut), (twin, held), (restored, held)):
        case.check(running(lib, each), each, case.steps[3:], values)
    state.reset()
    assert state.length == 0
    case.check(running(lib, state), state, case.steps[:2])


@pytest.mark.parametrize("kind", ["decoder", "recurrent", "window"])
def test_a_state_that_has_not_run_can_be_saved_and_restored(kind):
    case, lib = compiled(kind)
    state = lib.new_state(dict(lib.new_state()))
    case.check(running(lib, state), state, case.steps[:2])


def test_initial_values_size_the_tensors_that_they_leave_out():
    case, lib = compiled("decoder")
    state = lib.new_state({"keys": (keys := normal(2, 2, 100, 4))})
    state.truncate(3)
    held = {"keys": keys[:, :, :3], "values": empty(2, 2, 3, 4)}
    assert_holds(state, held)
    case.check(running(lib, state), state, held=held)


def test_threads_share_a_module_and_take_turns_on_a_state():
    case, lib = compiled("decoder")
    shared = lib.new_state()

    def converse(_):
        case.check(running(lib, state := lib.new_state()), state, case.steps[:4])
        for _ in range(50):
            lib.run(case.steps[1], state=shared)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(converse, range(3)))
    want = np.sin(case.steps[1]["x"]).repeat(150, axis=2)
    np.testing.assert_allclose(shared["keys"], want, atol=1e-6)


def test_a_dropped_state_is_freed_at_once():
    case, lib = compiled("decoder")
    gc.disable()
    try:
        lib.run(case.steps[0], state=(state := lib.new_state()))
        alive = weakref.ref(state)
        del state
        assert alive() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", [tw.GraphModule, tw.DebugGraphModule])
def test_an_executor_keeps_its_own(kind):
    case, lib = compiled("decoder")
    module = kind.create(lib.get_graph_json(), lib)

    def run(feeds):
        module.set_input(**feeds)
        shapes = module.get_output_shapes()
        if kind is tw.DebugGraphModule:
            module.profile(1)
        module.run()
        assert shapes[0] == module.get_output(0).shape
        return [module.get_output(n).numpy() for n in range(2)]

    case.check(run, module.get_state(), case.steps[:4])
    module.reset_state()
    case.check(run, module.get_state(), case.steps[:1])


def test_timing_repeats_the_first_run():
    case, lib = compiled("grouped")
    assert lib["time_runs"](case.steps[0], 0).seconds
    touched = {
        x.base for call in lib["time_kernels"](case.steps[0], 0).calls for x in call.arguments
    }
    assert touched >= {"keys", "values"}


@pytest.mark.parametrize("suffix", [".tar", pytest.param(".so", marks=pytest.mark.slow)])
def test_it_survives_export(suffix, tmp_path):
    case, lib = compiled("merged")
    lib.export_library(tmp_path / f"model{suffix}")
    loaded = tw.load_module(tmp_path / f"model{suffix}")
    assert loaded.states == lib.states
    case.check(running(loaded, state := loaded.new_state()), state)


def test_mistakes():
    case, lib = compiled("decoder")
    other, feeds = compiled("recurrent")[1], case.steps[0]
    for mistake, message in [
        (lambda: lib.run(feeds), r"pass state=lib.new_state\(\)"),
        (lambda: lib.run(feeds, state=other.new_state()), "another module"),
        (lambda: lib.run(feeds | {"x": empty()}, state=lib.new_state()), "has rank 0"),
        (lambda: lib.new_state({"key": 0}), "no state 'key'"),
        (lambda: lib.new_state([]), "must be a dictionary"),
        (lambda: lib.new_state({"keys": empty(1, 3, 0, 4)}), "size 3 on axis 1"),
        (lambda: lib.new_state({"keys": np.zeros((1, 2, 0, 4))}), "must be float32"),
        (lambda: lib.new_state(case.start | {"values": empty(2, 2, 1, 4)}), "'past' is 1"),
        (lambda: lib.new_state().truncate(1), "from 0 to 0"),
        (lambda: other.new_state().truncate(0), "use reset"),
        (lambda: pickle.dumps(lib.new_state()), "cannot be pickled"),
    ]:
        with pytest.raises(tw.Error, match=message):
            mistake()
