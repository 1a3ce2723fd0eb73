import pytest

import tilewright as tw
from tilewright.target import parse_target, with_dot_products

X86, ARM = "llvm -mtriple=x86_64-linux-gnu", "llvm -mtriple=aarch64-linux-gnu"


@pytest.mark.parametrize(
    ("text", "lanes", "registers"),
    [
        (X86, 4, 16),
        (f"{X86} -mcpu=x86-64-v3", 8, 16),
        (f"{X86} -mcpu=skylake-avx512", 16, 32),
        (f"{X86} -mcpu=x86-64 -mattr=+avx2", 8, 16),
        (f"{X86} -mcpu=x86-64-v4 -mattr=-avx512f", 8, 16),
        (f"{X86} -mcpu=x86-64-v3 -vector-width=128", 4, 16),
        (ARM, 4, 32),
        (f"{ARM} -mcpu=neoverse-n1", 4, 32),
    ],
)
def test_widths_follow_the_features(text: str, lanes: int, registers: int) -> None:
    target = parse_target(text)
    assert (target.lanes("float32"), target.registers) == (lanes, registers)
    assert target.lanes("float64") == lanes // 2


def test_a_feature_brings_what_it_needs_and_takes_away_what_needs_it() -> None:
    assert {"avx", "sse4.2"} <= set(parse_target(f"{X86} -mattr=+fma").features)
    left = set(parse_target(f"{X86} -mcpu=x86-64-v4 -mattr=-avx2").features)
    assert "avx" in left
    assert not any(name.startswith("avx512") for name in left)


def test_cpu_is_this_machine() -> None:
    host = parse_target("llvm")
    assert (
        parse_target("cpu").features == parse_target("llvm -mcpu=native").features == host.features
    )
    assert (host.cores, host.jit) == (tw.num_threads(), "orcjit")


def test_levels_are_distinct_and_the_best_comes_first() -> None:
    target = parse_target(f"{X86} -mcpu=haswell,cascadelake,x86-64,x86-64-v4,znver3 -num-cores=6")
    assert [x.cpu for x in target.levels] == ["cascadelake", "x86-64-v4", "haswell", "x86-64"]
    assert all(parse_target(x.text) == x and x.cores == 6 for x in target.levels)
    (added,) = set(with_dot_products(target)) - set(target.levels)
    assert (added.cpu, added.features[-1]) == ("haswell", "avxvnni")


def test_a_dot_product_that_is_turned_off_is_not_added() -> None:
    target = parse_target(f"{X86} -mcpu=x86-64-v2,x86-64-v3 -mattr=-avxvnni")
    assert with_dot_products(target) == target.levels


def test_options_are_kept() -> None:
    target = parse_target(f"{ARM}  -jit=mcjit -num-cores=6")
    assert (target.triple, target.jit, target.cores) == ("aarch64-unknown-linux-gnu", "mcjit", 6)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "unknown target"),
        ("opencl", "unknown target 'opencl'"),
        ("llvm -O3", "cannot read '-O3'.*-mcpu="),
        ("llvm mcpu=haswell", "cannot read"),
        ("llvm -mcpu=", "cannot read"),
        ("cuda -arch=sm_80 -precision=half", "-precision 'half'.*float32, tf32"),
        ("llvm -precision=tf32", "-precision 'tf32'.*float32, bfloat16"),
        ("cuda -arch=sm_75 -precision=tf32", "needs sm_80 or later"),
        (f"{X86} -mcpu=pentium", "CPU 'pentium'.*haswell"),
        (f"{ARM} -mcpu=haswell", "CPU 'haswell'.*neoverse-n1"),
        (f"{X86} -mcpu=haswell,", "CPU ''.*-mcpu=haswell,'"),
        (f"{ARM} -mcpu=generic,haswell", "CPU 'haswell'.*neoverse-n1"),
        (f"{ARM} -mattr=+avx2", "feature 'avx2'"),
        (f"{X86} -mattr=-sse2", "turns off sse2"),
        ("llvm -mtriple=riscv64-linux-gnu", "architecture 'riscv64'"),
        ("llvm -mtriple=aarch64-apple-darwin", "not Linux"),
        ("llvm -mtriple=x86_64-alpine-linux-musl", "with glibc"),
        ("llvm -mtriple=aarch64-linux-android", "with glibc"),
        ("llvm -jit=lazy", "JIT 'lazy'.*orcjit, mcjit"),
        ("llvm -vector-width=64", "vector width '64'"),
        ("llvm -l2-cache-kb=1M", "-l2-cache-kb .* positive integer"),
        ("llvm -num-cores=0", "positive integer"),
        ("llvm -num-cores=many", "positive integer"),
    ],
)
def test_a_bad_target_says_what_would_do(text: str, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        parse_target(text)
