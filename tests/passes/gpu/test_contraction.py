"""Products and convolutions in every type that has tensor cores, against NumPy in float64."""

import re

import ml_dtypes
import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node, normal
from tilewright.backends.cuda.nvrtc import compile_cuda

pytestmark = pytest.mark.cuda

TYPES = {"float16": np.float16, "bfloat16": ml_dtypes.bfloat16, "float32": np.float32}


def instructions(lib):
    """The names of the tensor-core functions that the kernels call."""
    return set(re.findall(r"tw_mma_(\w+)\(&", lib.get_source()))


def convolved(image, filters):
    padded = np.pad(image, [(0, 0), (0, 0), (1, 1), (1, 1)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))
    return np.einsum("nchwij,fcij->nfhw", windows, filters)


def check_floats(dtype, target, tolerance):
    """A weight, a second input read in either direction, and a window. No tile divides them."""
    nodes = [
        node("MatMul", "x w", "y"),
        node("Relu", "y", "weighted"),
        node("MatMul", "a b", "plain"),
        node("Gemm", "at bt", "turned", transA=1, transB=1),
        node("Conv", "image f", "c", pads=[1] * 4),
    ]
    shapes = {"a": (21, 51), "b": (51, 24), "at": (72, 40), "bt": (19, 72), "image": (1, 8, 9, 9)}
    weights = {"w": normal(152, 136, scale=0.1), "f": normal(24, 8, 3, 3, scale=0.1)}
    weights = {name: x.astype(TYPES[dtype]) for name, x in weights.items()}
    inputs = {name: (dtype, shape) for name, shape in (shapes | {"x": (130, 152)}).items()}
    lib = tw.compile(
        make_model(nodes, inputs, weights, ["weighted", "plain", "turned", "c"]), target
    )
    feeds = {name: normal(*shape).astype(TYPES[dtype]) for name, (_, shape) in inputs.items()}
    # Each of these may spoil only its own row, column or window.
    feeds["x"][3, 151] = feeds["a"][20, 0] = feeds["b"][50, 23] = feeds["at"][0, 1] = np.nan
    feeds["image"][0, 7, 0, 8] = np.nan
    v = {name: x.astype(np.float64) for name, x in (feeds | weights).items()}
    wanted = [np.maximum(v["x"] @ v["w"], 0), v["a"] @ v["b"], v["at"].T @ v["bt"].T]
    for got, want in zip(lib.run(feeds), [*wanted, convolved(v["image"], v["f"])], strict=True):
        bound = tolerance * np.nanmax(np.abs(want))
        np.testing.assert_allclose(got.astype(np.float64), want, rtol=0, atol=bound)
    return lib


@pytest.mark.parametrize(
    ("dtype", "options", "instruction", "tolerance"),
    [
        ("float16", "", "f16_f16", 1e-3),
        ("float32", "-precision=tf32", "tf32_tf32", 1e-3),
        pytest.param("bfloat16", "", "bf16_bf16", 8e-3, marks=pytest.mark.slow),
    ],
)
def test_floats_on_tensor_cores(dtype, options, instruction, tolerance):
    lib = check_floats(dtype, f"cuda -num-cores=1 {options}", tolerance)
    assert instructions(lib) == {instruction}
    assert max(max(x.shared_bytes) for x in lib.artifact.program.kernels) > 48 << 10


@pytest.mark.slow
@pytest.mark.usefixtures("simulator")
@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-3), ("float32", 1e-5)])
def test_a_pipeline_has_no_race_and_no_overrun(dtype, tolerance, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    lib = check_floats(dtype, "cuda -num-cores=1", tolerance)
    assert bool(instructions(lib)) == (dtype == "float16")


def check_bytes(target):
    nodes = [
        node("MatMulInteger", "u w zero", "weighted"),
        node("MatMulInteger", "s t", "plain"),
        node("ConvInteger", "image f zero", "c", pads=[1] * 4),
    ]
    kinds = {"u": ("uint8", (37, 400)), "s": ("int8", (20, 70)), "t": ("int8", (70, 33))}
    kinds["image"] = ("uint8", (1, 16, 7, 7))
    rng = np.random.default_rng(0)

    def draw(dtype, shape):
        return rng.integers(0, 256, shape).astype(dtype)

    weights = {"w": draw("int8", (400, 40)), "f": draw("int8", (24, 16, 3, 3)), "zero": np.uint8(9)}
    lib = tw.compile(make_model(nodes, kinds, weights, ["weighted", "plain", "c"]), target)
    feeds = {name: draw(*kind) for name, kind in kinds.items()}
    v = {name: x.astype(np.int64) for name, x in (feeds | weights).items()}
    wanted = [(v["u"] - 9) @ v["w"], v["s"] @ v["t"], convolved(v["image"] - 9, v["f"])]
    for got, want in zip(lib.run(feeds), wanted, strict=True):
        np.testing.assert_array_equal(got, want)
    assert instructions(lib) == {"u8_s8", "s8_s8"}


def test_bytes_on_tensor_cores_are_exact():
    check_bytes("cuda")


@pytest.mark.slow
def test_sm_75_has_smaller_instructions_and_no_asynchronous_copy():
    """Its PTX runs on any later GPU."""
    target = "cuda -arch=sm_75 -num-cores=1"
    check_bytes(target)
    lib = check_floats("float16", target, 1e-3)
    assert instructions(lib) == {"f16_f16"}
    assert max(max(x.shared_bytes) for x in lib.artifact.program.kernels) <= 64 << 10


LONG_SUM = """
tir.func @f(%a: !tir.buffer<[16, k], f16>, %b: !tir.buffer<[k, 16], f16>,
            %c: !tir.buffer<[16, 16], f32>) {
  tir.block "c" spatial(%i < 16, %j < 16) reduce(%k < k) {
    %x = tir.load %a[%i, %k]
    %y = tir.load %b[%k, %j]
    %wide_x = arith.extf %x : f16 to f32
    %wide_y = arith.extf %y : f16 to f32
    %p = arith.mulf %wide_x, %wide_y : f32
    tir.store add %p, %c[%i, %j]
  }
}
"""


@pytest.mark.slow
def test_a_long_sum_of_like_terms_stays_accurate():
    lib = tw.build(LONG_SUM, "cuda -num-cores=1")
    assert instructions(lib) == {"f16_f16"}
    values = np.random.default_rng(0).uniform(0.05, 1, (2, 16)).astype(np.float16)
    for length in (0, 5, 100_003):
        a, b = np.tile(values[0, :, None], length), np.tile(values[1], (length, 1))
        lib["f"](a, b, c := np.full((16, 16), np.nan, np.float32))
        np.testing.assert_allclose(c, np.outer(*values.astype(np.float64)) * length, rtol=2e-5)


def test_rows_whose_bound_needs_a_proof():
    """As many rows as the slice `x[-1:]` has."""
    lib = tw.build(LONG_SUM.replace("%i < 16", "%i < k - max(k - 1, 0)"), "cuda -num-cores=1")
    a, b = np.random.default_rng(0).integers(-5, 5, (2, 16, 16)).astype(np.float16)
    lib["f"](a, b, c := np.zeros((16, 16), np.float32))
    np.testing.assert_array_equal(c, np.vstack([a[:1] @ b, np.zeros((15, 16))]))


# Loops in the form that stored IR may have: single 16 x 16 tiles, and no swizzle.
TILES_OF_16 = """
tir.func @f(%a: !tir.buffer<[32, 16], f16>, %c: !tir.buffer<[32, 32], f32>) {
  tir.for %block < 1 blocks(32) {
    %staged = tir.alloc : !tir.buffer<[32, 16], f16, shared>
    %result = tir.alloc : !tir.buffer<[32, 32], f32, shared>
    tir.for %t < 512 threads {
      %v = tir.load %a[%t floordiv 16, %t mod 16]
      tir.store %v, %staged[%t floordiv 16, %t mod 16]
    }
    tir.for %warp < 1 warps {
      %sums = tir.alloc : !tir.buffer<[32, 32], f32, local>
      tir.for %m < 2 unrolled { tir.for %n < 2 unrolled {
        tir.for %i < 16 matrix { tir.for %j < 16 matrix {
          %one = arith.constant 1.0 : f32
          tir.store %one, %sums[%m * 16 + %i, %n * 16 + %j]
        } }
        tir.for %i < 16 matrix { tir.for %j < 16 matrix { tir.for %k < 16 matrix {
          %x = tir.load %staged[%m * 16 + %i, %k]
          %y = tir.load %staged[%n * 16 + %k, %j]
          %wide_x = arith.extf %x : f16 to f32
          %wide_y = arith.extf %y : f16 to f32
          %p = arith.mulf %wide_x, %wide_y : f32
          tir.store add %p, %sums[%m * 16 + %i, %n * 16 + %j]
        } } }
        tir.for %i < 16 matrix { tir.for %j < 16 matrix {
          %s = tir.load %sums[%m * 16 + %i, %n * 16 + %j]
          tir.store %s, %result[%m * 16 + %i, %n * 16 + %j]
        } }
      } }
    }
    tir.for %t < 1024 threads {
      %v = tir.load %result[%t floordiv 32, %t mod 32]
      tir.store %v, %c[%t floordiv 32, %t mod 32]
    }
  }
}
"""


def test_matrix_loops_written_by_hand():
    lib = tw.build(TILES_OF_16, "cuda")
    a = np.random.default_rng(0).integers(-5, 5, (32, 16)).astype(np.float16)
    lib["f"](a, c := np.zeros((32, 32), np.float32))
    np.testing.assert_array_equal(c, a @ np.hstack([a[:16], a[16:]]) + 1)
    assert instructions(lib) == {"f16_f16"}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("%s = tir.load %sums[%m * 16 + %i, %n * 16 + %j]", "%s = tir.load %sums[%j, %i]", "move"),
        ("%k < 16 matrix", "%k < 15 matrix", "multiple of"),
        ("tir.store add %p", "tir.store max %p", "must add a product"),
    ],
)
def test_matrix_loops_that_a_warp_cannot_run_are_refused(old, new, message):
    with pytest.raises(tw.Error, match=f"a warp cannot run the matrix loops at %i: .*{message}"):
        tw.build(TILES_OF_16.replace(old, new), "cuda")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dtype", "depth"), [("float16", 9000), ("float32", 1024), ("float32", "k")]
)
def test_the_largest_tiles_stay_in_registers(dtype, depth):
    shapes = {
        "x": (dtype, (4000, depth)),
        "w": (dtype, (depth, 4000)),
        "skip": (dtype, (4000, 4000)),
    }
    model = make_model([node("MatMul", "x w", "y"), node("Add", "y skip", "z")], shapes, {}, ["z"])
    log = compile_cuda(tw.compile(model, "cuda -arch=sm_90").get_source(), "sm_90").log
    assert set(re.findall(r"(\d+) bytes stack frame", log)) == {"0"}
