import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.onnx_backend.known import DISPUTED
from tests.onnx_backend.node_suite import cases, run_case


def surprises(names, device):
    outcomes = (run_case(name, device) for name in names)
    return [outcome for outcome in outcomes if outcome.kind != outcome.expected]


def test_the_selection_and_the_known_tests():
    assert len(cases()) == 1970
    assert cases().keys() >= DISPUTED


def test_a_sample():
    assert surprises(sorted(cases())[::60], "CPU") == []


@pytest.mark.cuda
@pytest.mark.slow
def test_a_sample_on_cuda():
    assert surprises(sorted(cases())[30::60], "CUDA") == []


@pytest.mark.slow
def test_every_node_test():
    jobs = str(len(os.sched_getaffinity(0)))
    result = subprocess.run(
        [sys.executable, "-m", "tests.onnx_backend.node_suite", "--jobs", jobs],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TILEWRIGHT_CACHE_DIR": "off"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert f"{len(cases())} tests: " in result.stdout
