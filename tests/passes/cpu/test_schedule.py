"""The CPU schedules against unscheduled loops and NumPy, with every tensor beside a guard page.

`TILEWRIGHT_TEST_SEED` draws other sizes.
"""

import os
from collections.abc import Sequence

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.passes.ir import run_passes
from tests.passes.schedule.workloads import FAMILIES, Sizes, Workload, module_of, operands_of
from tilewright.dialects import symbolic as sym
from tilewright.dtypes import Array

SEED = os.environ.get("TILEWRIGHT_TEST_SEED", "0")
TARGETS = [*(f"llvm -vector-width={bits}" for bits in (128, 256, 512)), "llvm -mcpu=x86-64"]


def _run(lib: tw.Module, inputs: Sequence[Array], like: Sequence[Array], end: bool) -> list[Array]:
    executor = tw.GraphModule(lib["default"](tw.cpu()))
    outputs = [guarded(np.full(x.shape, np.nan, np.float32), end) for x in like]
    for index, x in enumerate(inputs):
        executor.set_input_zero_copy(index, tw.from_dlpack(guarded(x, end)))
    for index, x in enumerate(outputs):
        executor.set_output_zero_copy(index, tw.from_dlpack(x))
    executor.run()
    return outputs


def _check(libs: Sequence[tw.Module], workloads: Sequence[Workload], s: Sizes) -> None:
    used = sym.variables(*(dim for w in workloads for shape in w.shapes for dim in shape))
    for turn in range(8 if used else 2):
        sizes = {name: s.choice(s.symbols[name]) for name in sorted(used)}
        inputs, wanted = [np.zeros((0, *sizes.values()), np.float32)], []
        for w in workloads:
            operands = operands_of(w, sizes)
            inputs += [x for n, x in enumerate(operands) if not (w.constant and n == 1)]
            wanted.append(w.reference(*(x.astype(np.float64) for x in operands)))
        for lib in libs:
            for w, got, want in zip(workloads, _run(lib, inputs, wanted, turn % 2 == 0), wanted):
                scale = np.abs(want[np.isfinite(want)]).max(initial=1)
                label = f"{w.shapes} at {sizes}"
                np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, err_msg=label)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("family", FAMILIES)
def test_schedules_keep_the_meaning(family: str, target: str) -> None:
    if "x86" in target and os.uname().machine != "x86_64":
        pytest.skip("needs an x86-64 host")
    s = Sizes(f"{SEED} {family} {target}")
    # Each family gets two targets with static sizes and two with open ones.
    s.symbolic = (list(FAMILIES).index(family) + TARGETS.index(target) + int(SEED)) % 2 == 0
    workloads = [FAMILIES[family](s)]
    module = module_of(workloads)
    libs = [tw.compile(module, target)]
    if target == TARGETS[0]:
        libs.append(
            tw.compile(run_passes(module, "relax-legalize", "tir-lower-blocks"), opt_level=0)
        )
    _check(libs, workloads, s)


@pytest.mark.parametrize(
    ("target", "lanes"),
    [
        ("llvm -mtriple=aarch64-linux-gnu", 4),
        ("llvm -mtriple=x86_64-linux-gnu -mcpu=x86-64-v4", 16),
    ],
)
def test_other_machines_get_code_of_their_width(target: str, lanes: int) -> None:
    s = Sizes(f"{SEED} {target}")
    s.symbolic = True
    workloads = [FAMILIES[name](s) for name in ("matmul", "depthwise", "softmax", "transpose")]
    assert f"<{lanes} x float>" in tw.compile(module_of(workloads), target).get_source()
