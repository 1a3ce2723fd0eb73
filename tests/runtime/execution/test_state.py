"""States, against ONNX Runtime with its outputs fed back as inputs."""

from functools import cache

import pytest

import tilewright as tw
from tests import stateful

KINDS = ["decoder", "recurrent", "window", "merged", "looping", "grouped"]


@cache
def compiled(kind):
    case = getattr(stateful, kind)()
    return case, tw.compile(case.model, states=case.states)


def started(kind):
    case, lib = compiled(kind)
    state = lib.new_state()
    return case, lambda feeds: lib.run(feeds, state=state), state


@pytest.mark.parametrize("kind", KINDS)
def test_runs_continue_from_the_last(kind):
    case, run, state = started(kind)
    case.check(run, state)
