import json
import os
import struct

import numpy as np
import pytest

import tilewright as tw
from tests.models import normal
from tilewright.runtime.files import weights

ENTRY = {"dtype": "F32", "shape": [2], "data_offsets": [0, 8]}
DEEP = "[" * 200_000 + "]" * 200_000


def safetensors(header, size=8):
    text = header if isinstance(header, str) else json.dumps(header)
    return struct.pack("<Q", len(text)) + text.encode() + bytes(size)


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(safetensors({"x": ENTRY, "y": ENTRY}), id="the same bytes twice"),
        pytest.param(
            safetensors({"x": ENTRY, "y": ENTRY | {"data_offsets": [4, 12]}}, 12), id="overlap"
        ),
        pytest.param(safetensors({"x": ENTRY | {"data_offsets": [4, 12]}}, 12), id="gap"),
        pytest.param(safetensors({"x": ENTRY}, 12), id="bytes left over"),
        pytest.param(safetensors(f'{{"x": {DEEP}}}'), id="deep"),
        pytest.param(safetensors({"x": ENTRY | {"shape": [3]}}), id="size"),
        pytest.param(safetensors({"x": ENTRY | {"shape": [-1, -2]}}), id="shape"),
        pytest.param(safetensors({"x": ENTRY | {"data_offsets": [-8, 0]}}), id="place"),
        pytest.param(safetensors({"x": ENTRY | {"data_offsets": None}}), id="no place"),
    ],
)
def test_a_bad_header(saved, tmp_path):
    (path := tmp_path / "w.safetensors").write_bytes(saved)
    for load, source in ((tw.load_param_dict, saved), (tw.tensor_cache.load, path)):
        with pytest.raises(tw.Error, match="header is malformed"):
            load(source)


def test_an_unknown_element_type():
    with pytest.raises(tw.Error, match="'x' has the element type F8_E5M2"):
        tw.load_param_dict(safetensors({"x": ENTRY | {"dtype": "F8_E5M2", "shape": [8]}}))


def test_tensors_may_be_listed_in_any_order():
    header = {"a": ENTRY | {"data_offsets": [8, 16]}, "b": ENTRY}
    loaded = tw.load_param_dict(safetensors(header, 0) + struct.pack("<4f", 1, 2, 3, 4))
    assert {name: x.numpy().tolist() for name, x in loaded.items()} == {"a": [3, 4], "b": [1, 2]}


def test_a_deep_index(tmp_path):
    (tmp_path / "tensor-cache.json").write_text(DEEP)
    with pytest.raises(tw.Error, match="it is not JSON"):
        tw.tensor_cache.load(tmp_path)


def test_a_pipe():
    reader, writer = os.pipe()
    with open(reader, "rb"):
        with open(writer, "wb") as file:
            file.write(tw.save_param_dict({"x": normal(5)}))
        loaded = tw.load_param_dict(f"/dev/fd/{reader}")
    np.testing.assert_array_equal(loaded["x"].numpy(), normal(5))


def test_a_file_that_is_saved_again_while_it_is_read(tmp_path, monkeypatch):
    (path := tmp_path / "w.safetensors").write_bytes(tw.save_param_dict({"x": normal(5)}))
    os.utime(path, (0, 0))
    read = weights._array

    def save_and_read(*arguments):
        path.write_bytes(tw.save_param_dict({"x": -normal(5)}))
        return read(*arguments)

    monkeypatch.setattr(weights, "_array", save_and_read)
    with pytest.raises(tw.Error, match="written to while it was read"):
        tw.load_param_dict(path)
