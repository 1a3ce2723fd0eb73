from dataclasses import replace

import llvmlite.binding as llvm
import pytest

from tilewright import target as targets
from tilewright.runtime.host import cpus, features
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


ARMV8 = "fp asimd evtstrm aes pmull sha1 sha2 crc32 cpuid"
GRAVITON_2 = f"{ARMV8} atomics fphp asimdhp asimdrdm lrcpc dcpop asimddp ssbs"
GRAVITON_3 = f"{GRAVITON_2} jscvt fcma sha3 sha512 sve asimdfhm svei8mm svebf16 i8mm bf16 dgh rng"


@pytest.mark.parametrize(
    ("architecture", "name", "listed", "seen_by_llvm"),
    [
        # LLVM's getHostCPUFeatures translates only a few of the names that Linux has on AArch64.
        ("aarch64", "cortex-a72", f"Features\t: {ARMV8}", {"neon": True, "crc": True}),
        ("aarch64", "neoverse-n1", f"Features\t: {GRAVITON_2}", {"neon": True, "lse": True}),
        ("aarch64", "neoverse-v1", f"Features\t: {GRAVITON_3}", {"neon": True, "lse": True}),
        ("x86_64", "x86-64", "flags\t\t: sse2 avx512f", {"sse2": True, "avx512f": False}),
    ],
)
def test_the_native_target_has_every_feature_of_the_cpu(
    architecture, name, listed, seen_by_llvm, tmp_path, monkeypatch
):
    (tmp_path / "cpuinfo").write_text(f"processor\t: 0\nBogoMIPS\t: 243.75\n{listed}\n")
    monkeypatch.setattr(features, "_CPUINFO", tmp_path / "cpuinfo")
    monkeypatch.setattr(features, "_flags", features._flags.__wrapped__)
    monkeypatch.setattr(targets, "host_cpu", cpus.host_cpu.__wrapped__)
    monkeypatch.setattr(targets, "host_architecture", lambda: architecture)
    monkeypatch.setattr(llvm, "get_host_cpu_name", lambda: name)
    monkeypatch.setattr(llvm, "get_host_cpu_features", lambda: seen_by_llvm)
    assert set(parse_target("llvm").features) == set(cpus.CPUS[architecture][name])
