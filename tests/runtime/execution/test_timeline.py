from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node, normal

LOOKUP = make_model(
    [node("Gather", "table ids", "rows"), node("MatMul", "rows w", "y")],
    {"ids": ("int64", ("n",))},
    {"table": normal(1000, 16), "w": normal(16, 32)},
)
IDS = {"ids": np.arange(3)}

DOUBLINGS = """
!t = !relax.tensor<[n], f32>
relax.func @main(%x: !t, %count: !relax.tensor<[1], i64>) names ["x", "count"] -> ["y"] {
  relax.match_cast(%count) {symbols = [?limit]}
  %last = relax.loop(%x) {index = i, limit = ?limit} args(%carried: !t) {
    %next = relax.add(%carried, %carried) : !t
    relax.yield(%next)
  } : !t
  relax.return(%last)
}
"""


@pytest.fixture(scope="module")
def lib(target):
    return tw.compile(LOOKUP, target, opt_level=0)


def call_from(timeline, name):
    return [call for call in timeline.calls if name in call.nodes[0]][-1]


def test_a_table_counts_only_for_the_rows_that_are_read(lib):
    gather = call_from(lib["time_kernels"](IDS, 0), "Gather")
    (table,) = (x for x in gather.arguments if x.space == "weight")
    assert (table.size, table.touched) == (1000 * 16 * 4, 3 * 16 * 4)


def test_calls_have_times_and_places(lib):
    timeline = lib["time_kernels"](IDS, 0)
    product = call_from(timeline, "MatMul")
    assert timeline.runs == (1 if timeline.simulated else 3)
    assert timeline.simulated or 0 < product.least_seconds <= product.seconds
    assert product.operations["float32"] >= 2 * 3 * 16 * 32
    (result,) = (x for x in product.arguments if x.role == "write")
    assert (result.space, result.base, result.shape) == ("output", "y", (3, 32))


def test_a_library_keeps_its_counts_and_runs_without_them(lib, tmp_path):
    def counts(module):
        module.export_library(tmp_path / "m.tar")
        calls = tw.load_module(tmp_path / "m.tar")["time_kernels"](IDS, 0).calls
        return [call.operations for call in calls]

    want = [call.operations for call in lib["time_kernels"](IDS, 0).calls]
    assert counts(lib) == want
    assert counts(tw.Module.from_artifact(replace(lib.artifact, work=()))) == [None] * len(want)


def test_each_turn_of_a_loop_is_a_call():
    inputs = {"x": normal(10), "count": np.array([40])}
    calls = tw.build(DOUBLINGS)["time_kernels"](inputs, 0).calls
    assert [call.operations["float32"] for call in calls if call.kernel == "add"] == [10] * 40


def test_wrong_inputs(lib):
    with pytest.raises(tw.Error, match="missing input 'ids'"):
        lib["time_kernels"]({"w": normal(16, 32)}, 0)
