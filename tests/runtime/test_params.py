import tracemalloc

import numpy as np
import pytest
import safetensors.numpy

import tilewright as tw
from tests.conftest import require_module
from tests.models import normal
from tilewright import dtypes

EVERY_KIND = {
    **{dtype: np.arange(6).reshape(2, 3).astype(dtypes.to_numpy(dtype)) for dtype in dtypes.ALL},
    "scalar": np.array(2.5, np.float32),
    "empty": np.zeros((0, 3), np.float32),
    'a/b:0 "é"': normal(3),
}

# apache-tvm's bytes for {"ab": np.arange(3, dtype="int16"), "b": np.array(True)}.
FROM_TVM = bytes.fromhex(
    "b79c04054f8de5f7 0000000000000000 0200000000000000 0200000000000000 6162 0100000000000000 62"
    "0200000000000000 3fa1b496f0405edd 0000000000000000 0100000000000000 01000000 00100100"
    "0300000000000000 0600000000000000 000001000200 3fa1b496f0405edd 0000000000000000"
    "0100000000000000 00000000 06080100 0100000000000000 01"
)


def assert_same(got, want):
    assert got.keys() == want.keys()
    for name, array in want.items():
        assert (got[name].dtype, got[name].shape) == (array.dtype.name, array.shape), name
        np.testing.assert_array_equal(got[name].numpy(), array, name)


def test_round_trip():
    assert_same(tw.load_param_dict(tw.save_param_dict(EVERY_KIND)), EVERY_KIND)
    assert tw.load_param_dict(tw.save_param_dict({})) == {}


def test_saves_values_not_memory():
    x = normal(4, 6)
    arrays = {"transposed": x.T, "strided": x[::2, ::-1], "swapped": x.astype(">f4")}
    saved = tw.save_param_dict({**arrays, "tensor": tw.tensor(x)})
    assert_same(tw.load_param_dict(saved), {**arrays, "tensor": x})


def test_the_format_is_safetensors(tmp_path):
    x = normal(4, 6)
    np.testing.assert_array_equal(safetensors.numpy.load(tw.save_param_dict({"x": x}))["x"], x)
    safetensors.numpy.save_file({"x": x}, tmp_path / "w.safetensors", metadata={"by": "test"})
    assert_same(tw.load_param_dict(tmp_path / "w.safetensors"), {"x": x})


def test_loaded_tensors_own_their_memory():
    saved = bytearray(tw.save_param_dict({"x": normal(5)}))
    loaded = tw.load_param_dict(saved)
    saved[:] = bytes(len(saved))
    assert_same(loaded, {"x": normal(5)})


def test_a_file_is_copied_to_memory_once(tmp_path):
    arrays = {f"w{n}": normal(4096, seed=n) for n in range(100)}  # Small, so NumPy allocates them.
    (path := tmp_path / "w.safetensors").write_bytes(tw.save_param_dict(arrays))
    tracemalloc.start()
    try:
        loaded = tw.load_param_dict(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert 1 < peak / path.stat().st_size < 1.5
    path.write_bytes(b"")
    assert_same(loaded, arrays)
    loaded["w0"].copyfrom(arrays["w1"])


def test_reads_the_format_of_tvm():
    want = {"ab": np.arange(3, dtype="int16"), "b": np.array(True)}
    assert_same(tw.load_param_dict(FROM_TVM), want)


@pytest.mark.slow
def test_reads_what_tvm_writes():
    saved = require_module("tvm").runtime.save_param_dict(EVERY_KIND)
    assert_same(tw.load_param_dict(saved), EVERY_KIND)


@pytest.mark.parametrize(
    "saved", [FROM_TVM, tw.save_param_dict({"x": normal(5)})], ids=["tvm", "own"]
)
def test_damage_is_an_error_and_never_another_exception(saved):
    for size in range(len(saved)):
        with pytest.raises(tw.Error, match="cannot load the parameters"):
            tw.load_param_dict(saved[:size])
    refused = 0
    for index in range(len(saved)):
        try:
            tw.load_param_dict(saved[:index] + b"\xff" + saved[index + 1 :])
        except tw.Error:
            refused += 1
    assert refused > len(saved) // 2


def test_bad_arguments(tmp_path):
    with pytest.raises(tw.Error, match="name 3"):
        tw.save_param_dict({3: normal(1)})
    with pytest.raises(tw.Error, match="'z' has the element type complex128"):
        tw.save_param_dict({"z": np.array([1j])})
    with pytest.raises(tw.Error, match=r"absent\.bin: No such file"):
        tw.load_param_dict(tmp_path / "absent.bin")
    with pytest.raises(tw.Error, match="bytes or a path, not dict"):
        tw.load_param_dict({})
