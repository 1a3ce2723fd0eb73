from dataclasses import replace

import pytest

from tilewright.runtime import cpus
from tilewright.target import parse_target


def test_the_spelled_out_target_is_this_machine():
    spelled, native = parse_target(cpus.host_target()), parse_target("llvm")
    known = native.cpu in cpus.CPUS[native.architecture]
    assert spelled == replace(native, text=spelled.text, cpu=native.cpu if known else "generic")


@pytest.mark.parametrize(
    ("architecture", "name", "like", "hidden", "tuned_for"),
    [
        ("x86_64", "znver4", "znver4", (), "znver4"),
        ("x86_64", "sapphirerapids", "alderlake", (), "sapphirerapids"),
        ("x86_64", "haswell", "haswell", ("fma", "bmi2"), "haswell"),
        ("x86_64", "not-yet-made", "sapphirerapids", (), "generic"),
        ("aarch64", "neoverse-v9", "neoverse-v2", ("bf16",), "generic"),
    ],
)
def test_another_machine_is_described_exactly(
    monkeypatch, architecture, name, like, hidden, tuned_for
):
    present = set(cpus.CPUS[architecture][like]) - set(hidden)
    monkeypatch.setattr(cpus, "host_architecture", lambda: architecture)
    monkeypatch.setattr(cpus, "host_cpu", lambda _: (name, ()))
    monkeypatch.setattr(cpus, "has_feature", present.__contains__)
    monkeypatch.setattr(cpus, "host_l2_bytes", lambda: 1280 << 10)
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "48")
    text = cpus.host_target()
    monkeypatch.undo()
    target = parse_target(text)
    assert (target.architecture, target.cpu) == (architecture, tuned_for)
    assert (set(target.features), target.l2_bytes, target.cores) == (present, 1280 << 10, 48)
