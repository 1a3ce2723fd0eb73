"""The functions that are computed by polynomials, and the 16-bit conversions.

`python -m tests.backends.test_approximations STRIDE [TARGET]` prints docs/numerics.md's maxima.
"""

import math
import platform
import sys
from collections.abc import Callable
from functools import cache

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tilewright.dtypes import Array

# Without FMA and F16C the same formulas round differently, and conversions take another path.
TARGETS = ["llvm", *["llvm -mcpu=x86-64"] * (platform.machine() == "x86_64")]
SPECIAL = np.array(
    [0.0, -0.0, np.inf, -np.inf, np.nan, 88.72, 88.73, -87.3, 3.9, 8.7, -1], np.float32
)
FLUSHED = 2e-38
"""Results below this may be 0, so their error is absolute."""


def _erf(x: Array) -> Array:
    inside, result = np.abs(x) < 6, np.sign(x)
    tiny = np.abs(x) < 1e-9
    result[tiny] = x[tiny] * (2 / math.sqrt(math.pi))
    result[inside & ~tiny] = list(map(math.erf, x[inside & ~tiny].tolist()))
    return result


# Each function in float64, and the promised bound on its relative error.
FUNCTIONS: dict[str, tuple[Callable[[Array], Array], float]] = {
    "exp": (np.exp, 2.5e-7),
    "erf": (_erf, 5e-7),
    "tanh": (np.tanh, 5e-7),
    "sigmoid": (lambda x: 1 / (1 + np.exp(-x)), 3e-7),
    "log": (np.log, 3e-7),
    "log1p": (np.log1p, 4e-7),
    "sin": (np.sin, 3e-7),
    "cos": (np.cos, 3e-7),
}


@cache
def _compiled(operation: str, source: str, result: str, target: str) -> Callable[[Array], Array]:
    lib = tw.build(
        f"""relax.func @main(%x: !relax.tensor<[n], {source}>) {{
          %y = relax.{operation} : !relax.tensor<[n], {result}>
          relax.return(%y)
        }}""",
        target,
    )
    return lambda x: lib.run({"input0": x})[0]


def largest_error(name: str, x: Array, target: str) -> float:
    got = _compiled(f"{name}(%x)", "f32", "f32", target)(x)
    with np.errstate(all="ignore"):
        want = FUNCTIONS[name][0](x.astype(np.float64))
        exact = ~np.isfinite(want.astype(np.float32))
        np.testing.assert_array_equal(got[exact], want[exact].astype(np.float32))
    got, want = got[~exact], want[~exact]
    small = np.abs(want) < FLUSHED
    assert (np.abs(got[small] - want[small]) <= FLUSHED).all()
    return float(np.abs(got[~small] / want[~small] - 1).max(initial=0))


def _floats(start: int, stop: int, stride: int) -> Array:
    return np.arange(start, stop, stride, np.int64).astype(np.uint32).view(np.float32)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", FUNCTIONS)
def test_the_error_is_small_over_all_of_float32(name: str, target: str) -> None:
    x = np.concatenate([_floats(0, 1 << 32, 4099), SPECIAL])
    assert largest_error(name, x, target) <= FUNCTIONS[name][1]


@pytest.mark.parametrize(
    ("name", "want"),
    [("exp", [0, 1, np.inf]), ("erf", [-1, 0, 1]), ("tanh", [-1, 0, 1]), ("sigmoid", [0, 0.5, 1])],
)
def test_the_limits_are_exact(name: str, want: list[float]) -> None:
    x = np.array([-np.inf, 0, np.inf], np.float32)
    assert _compiled(f"{name}(%x)", "f32", "f32", "llvm")(x).tolist() == want


@pytest.mark.parametrize("target", TARGETS)
def test_gelu_keeps_its_negative_tail(target: str) -> None:
    x = np.linspace(-7, 7, 20_000, dtype=np.float32)
    gelu = _compiled("gelu(%x)", "f32", "f32", target)
    got, want = gelu(x) / x, np.array([math.erfc(-v / math.sqrt(2)) / 2 for v in x.tolist()])
    assert np.abs(got - want).max() <= 4e-7
    assert np.abs(got / want - 1)[x >= -4].max() <= 4e-4
    ends = np.array([-np.inf, -1e30, 1e30, np.inf, np.nan], np.float32)
    np.testing.assert_array_equal(gelu(ends), np.array([np.nan, 0, *ends[2:]], np.float32))


def _assert_same_bits(got: Array, want: Array) -> None:
    """NaNs may differ in their sign and payload."""
    nan = np.isnan(want.astype(np.float32))
    np.testing.assert_array_equal(np.isnan(got.astype(np.float32)), nan)
    np.testing.assert_array_equal(*(x[~nan].view(f"u{x.itemsize}") for x in (got, want)))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
@np.errstate(all="ignore")
def test_conversions_round_to_nearest_even(name: str, dtype: type, target: str) -> None:
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    wide = every.astype(np.float32)
    _assert_same_bits(_compiled("cast(%x) {dtype = f32}", name, "f32", target)(every), wide)

    # Rounding can change only at a value or half way to the next, so try both and their neighbours.
    halves = (wide[:-1] / np.float64(2) + wide[1:] / np.float64(2)).astype(np.float32)
    edges = np.concatenate([wide, halves, np.array([65520, -65520], np.float32)]).view(np.uint32)
    x = np.concatenate([edges - 1, edges, edges + 1]).view(np.float32)
    x = np.concatenate([x, _floats(0x8000, 1 << 32, 1 << 16)])
    narrowed = _compiled(f"cast(%x) {{dtype = {name}}}", "f32", name, target)(x)
    _assert_same_bits(narrowed, x.astype(dtype))


if __name__ == "__main__":
    stride, target = int(sys.argv[1]), "".join(sys.argv[2:]) or "llvm"
    for function in FUNCTIONS:
        chunks = (_floats(start, start + (1 << 22), stride) for start in range(0, 1 << 32, 1 << 22))
        print(function, f"{max(largest_error(function, x, target) for x in chunks):.2e}")
