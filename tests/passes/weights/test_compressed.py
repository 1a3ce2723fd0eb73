"""Weights that are stored in 12 bits lose nothing, whatever they and the rows hold."""

import platform
from dataclasses import replace
from functools import cache

import ml_dtypes
import numpy as np
import onnxruntime
import pytest

import tilewright as tw
from tests.llm import folders
from tests.models import assert_close, make_model, node, normal
from tilewright import llm
from tilewright.passes.weights.compressed import CompressWeights

DEPTH, COLUMNS = 328, 75  # The last block and the last panel are short.
ROWS = [1, 2, 3, 4, 5, 6, 13, 301]


def _rounded(x):
    return x.astype(ml_dtypes.bfloat16).astype(np.float32)


def _weights(depth=DEPTH, columns=COLUMNS, seed=0):
    """With outliers below and above the window, in every corner, and with zeros."""
    rng = np.random.default_rng(seed)
    w = rng.standard_normal((depth, columns), np.float32)
    w *= np.where(rng.random(w.shape) < 0.002, 2.0 ** rng.integers(-100, 6, w.shape), 1)
    w[rng.random(w.shape) < 0.05] = 0
    w[[0, 0, -1, -1], [0, -1, 0, -1]] = 1e-20, -300, 700, -1e-30
    return _rounded(w)


def _compile(model, target, stepwise=True, **options):
    def pipeline(passes):
        small = {"cached_bytes": 0, "stepwise": stepwise}
        return [replace(x, **small) if isinstance(x, CompressWeights) else x for x in passes]

    return tw.compile(model, target, pipeline=pipeline, **options)


def _product(w, rows="n"):
    return make_model([node("MatMul", "x w", "y")], {"x": (rows, len(w))}, {"w": w})


def _is_compressed(lib):
    return "_12bit" in lib.get_source()


@cache
def _lib(bits):
    lib = _compile(_product(_weights()), f"llvm -vector-width={bits}")
    assert _is_compressed(lib)
    return lib


def _times(lib, x, rows):
    return np.concatenate([lib.run({"x": x[n : n + rows]})[0] for n in range(0, len(x), rows)])


@pytest.fixture(params=[256, 512])
def lib(request):
    return _lib(request.param)


@pytest.mark.parametrize("rows", ROWS)
def test_every_weight_comes_back_bit_for_bit(lib, rows):
    np.testing.assert_array_equal(_times(lib, np.eye(DEPTH, dtype=np.float32), rows), _weights())


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("rows", ROWS)
def test_rows_of_any_size(lib, rows, size):
    x = normal(rows, DEPTH) * np.float32(size)
    got = lib.run({"x": x})[0].astype(np.float64) / size
    assert_close([got], [x.astype(np.float64) @ _weights() / size], 1e-6)


@pytest.mark.parametrize("value", [np.inf, -np.inf, np.nan, 1e30])
@pytest.mark.parametrize("rows", [1, 3, 7])
def test_an_extreme_term_meets_the_true_weights_and_no_other_row(lib, rows, value):
    x = normal(rows, DEPTH)
    (usual,) = lib.run({"x": x})
    x[-1, 0] = value
    (got,) = lib.run({"x": x})
    with np.errstate(invalid="ignore"):
        want = (x[-1, :, None].astype(np.float64) * _weights()).sum(0)
    np.testing.assert_allclose(got[-1], want, rtol=1e-4)
    np.testing.assert_array_equal(got[:-1], usual[:-1])


def test_the_bits_are_the_same_on_any_number_of_threads(tmp_path):
    _lib(256).export_library(tmp_path / "m.tar")
    results = set()
    for threads in (1, 3, 16):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        session = tw.InferenceSession(tmp_path / "m.tar", options)
        results.add(b"".join(session.run(None, {"x": normal(n, DEPTH)})[0].tobytes() for n in ROWS))
    assert len(results) == 1


def test_weights_that_are_not_finite():
    w = _weights()
    w[5, :3] = np.inf, -np.inf, np.nan
    lib = _compile(_product(w, rows=1), "llvm -vector-width=256")
    assert _is_compressed(lib)
    got = lib.run({"x": np.ones((1, DEPTH), np.float32)})[0]
    np.testing.assert_allclose(got[0], w.astype(np.float64).sum(0), rtol=1e-4, atol=1e-4)


def test_a_column_of_outliers_whose_first_drowns_the_others():
    w = np.ones((8192, 64), np.float32)
    w[:, 3] = np.where(np.arange(len(w)) % 8, 0, 0.99 * 2.0**-16)
    w[0, 3] = 256
    lib = _compile(_product(w := _rounded(w)), "llvm -vector-width=256")
    assert _is_compressed(lib)
    for rows in (1, 3, 9):
        (got,) = lib.run({"x": np.ones((rows, len(w)), np.float32)})
        np.testing.assert_allclose(got[-1], w.sum(0, np.float64), rtol=2e-5)


def test_a_profile_counts_the_products_of_many_rows():
    lib = _compile(_product(_weights(512, 192)), "llvm -vector-width=256")
    (call,) = lib["time_kernels"]({"x": normal(240, 512)}, 0).calls
    assert call.operations["float32"] == pytest.approx(2 * 240 * 512 * 192, rel=0.1)


def test_they_take_under_13_bits_each():
    w = _weights(512, 256)
    lib = _compile(_product(w, rows=1), "llvm -vector-width=256")
    assert sum(x.numpy().nbytes for x in lib.get_params().values()) < w.size * 13 / 8


@pytest.mark.parametrize(
    "where", [np.s_[:72, 7], np.s_[::8], np.s_[::16, ::8]], ids=["one block", "most", "all in all"]
)
def test_too_many_outliers_keep_the_weights_in_16_bits(where):
    w = _weights()
    w[where] *= 2.0**-20
    lib = _compile(_product(w, rows=1), "llvm -vector-width=256")
    assert {str(x.dtype) for x in lib.get_params().values()} == {"bfloat16"}


def test_a_model_with_a_state_is_taken_to_run_in_steps():
    w, x = _weights(), normal(2, DEPTH)
    nodes = [node("MatMul", "x w", "y"), node("Concat", "past y", "present", axis=0)]
    inputs = {"x": ("n", DEPTH), "past": ("m", COLUMNS)}
    model = make_model(nodes, inputs, {"w": w}, outputs=["y", "present"])
    lib = _compile(model, "llvm -vector-width=256", False, states={"past": "present"})
    assert _is_compressed(lib)
    assert_close(lib.run({"x": x}, state=lib.new_state()), [x @ w], 1e-6)


@pytest.mark.parametrize(
    "seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in range(1, 16))]
)
def test_random_layers(seed):
    rng = np.random.default_rng(seed)
    depth, columns = 8 * int(rng.integers(16, 150)), int(rng.integers(128, 300))
    w, bias = (
        _weights(depth, columns, seed) * np.float32(2.0 ** rng.integers(-9, 3)),
        normal(columns),
    )
    transposed, rows = seed % 2 == 0, [1, "n", 3, "n"][seed // 2 % 4]
    nodes = [node("Gemm", "x w bias", "a", transB=int(transposed)), node("Relu", "a", "y")]
    weights = {"w": w.T.copy() if transposed else w, "bias": bias}
    model = make_model(nodes, {"x": (rows, depth)}, weights)
    lib = _compile(model, f"llvm -vector-width={rng.choice([256, 512])}")
    assert _is_compressed(lib)
    for count in [0, *ROWS] if rows == "n" else [rows]:
        x = normal(count, depth)
        want = np.maximum(x.astype(np.float64) @ w + bias, 0).astype(np.float32)
        assert_close(lib.run({"x": x}), [want], 1e-6)


@pytest.mark.slow
def test_the_graph_for_the_first_tokens_shares_the_decoders_words(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(CompressWeights, "_stay_in_cache", lambda *_: False)
    monkeypatch.setattr(folders, "WIDTH", width := 128)
    shapes = {"table": (folders.VOCABULARY, width), "head": (width, folders.VOCABULARY)}
    for seed, (name, shape) in enumerate((shapes | dict.fromkeys("QKVS", (width, width))).items()):
        monkeypatch.setitem(folders.WEIGHTS, name, _rounded(normal(*shape, seed=seed, scale=0.1)))
    folder, source = folders.seq2seq(tmp_path / "model"), [1, 2, 3]
    model = llm.load(folder, target="llvm -vector-width=256")

    def words(network):
        return {id(x) for x in network.lib.artifact.weights if x.ndim == 4}

    assert words(model._networks.first) == words(model._networks.decoder) != set()
    sequence, reference = model.start(source), folders.Reference(folder, source)
    for tokens in ([5, 6], [7]):
        assert_close([sequence.feed(tokens)], [reference.logits(sequence.tokens)])


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are x86-64's")
def test_a_library_for_several_cpus_packs_them_when_it_is_loaded():
    w = _weights()
    lib = _compile(_product(w), "llvm -mcpu=x86-64-v2,x86-64-v3")
    np.testing.assert_array_equal(_times(lib, np.eye(DEPTH, dtype=np.float32), 1), w)
