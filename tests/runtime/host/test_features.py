import llvmlite.binding as llvm
import pytest

import tilewright as tw
from tilewright.runtime.host import features
from tilewright.runtime.program.artifact import Machine

HOST = f"{features.host_architecture()}-linux-gnu"
NAMES = {
    "x86_64": """sse2 sse3 ssse3 sse4.1 sse4.2 popcnt avx avx2 fma f16c bmi bmi2 lzcnt movbe avx512f
        avx512bw avx512cd avx512dq avx512vl avx512vnni avx512vbmi avx512vbmi2 avx512bf16 avx512fp16
        avxvnni gfni""",
    "aarch64": "neon dotprod fullfp16 i8mm bf16 lse",
}[features.host_architecture()].split()


def accepts(*names: str) -> bool:
    try:
        features.check_machine(Machine("llvm", HOST, names))
    except tw.Error:
        return False
    return True


def test_agrees_with_llvm_about_this_cpu():
    seen = llvm.get_host_cpu_features()
    assert {n: accepts(n) for n in NAMES if n in seen} == {n: seen[n] for n in NAMES if n in seen}


def test_names_every_missing_feature(monkeypatch):
    monkeypatch.setattr(features, "_flags", lambda: frozenset({"pni", "avx2"}))
    machine = Machine("llvm -mcpu=znver4", HOST, ("sse3", "avx512f", "avx2", "gfni"))
    with pytest.raises(tw.Error, match=r"znver4.*lacks: avx512f, gfni;"):
        features.check_machine(machine)


def test_refuses_another_architecture():
    with pytest.raises(tw.Error, match="compiled for riscv64"):
        features.check_machine(Machine("llvm", "riscv64-linux-gnu", ()))
