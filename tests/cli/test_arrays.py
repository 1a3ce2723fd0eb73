from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tilewright.cli.arrays import read_inputs, write_outputs
from tilewright.runtime.program.program import TensorInfo


def inputs(*names: str) -> list[TensorInfo]:
    return [TensorInfo(name, "int64", ()) for name in names]


@pytest.fixture(autouse=True)
def files(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.chdir(tmp_path)
    np.save("a.npy", 1)
    np.save("k=2.npy", 2)
    np.savez("both.npz", a=3, b=4)
    np.save("objects.npy", np.array([{}]))
    Path("empty.npy").touch()
    Path("cut.npz").write_bytes(Path("both.npz").read_bytes()[:-30])
    Path("set").mkdir()
    Path("nothing").mkdir()
    for path, value, name in [
        ("set/input_0.pb", 5, ""),
        ("set/input_1.pb", 6, ""),
        ("t.pb", 7, "b"),
    ]:
        onnx.save_tensor(onnx.numpy_helper.from_array(np.array(value), name), path)
    Path("bad.pb").write_text("not a tensor")


@pytest.mark.parametrize(
    ("texts", "want"),
    [
        (["both.npz"], {"a": 3, "b": 4}),
        (["a.npy"], {"only": 1}),
        (["k=2.npy"], {"only": 2}),
        (["a.npy", "a=b=k=2.npy"], {"a": 1, "a=b": 2}),
        (["set"], {"z": 5, "a": 6}),
        (["t.pb", "set/input_0.pb"], {"a": 5, "b": 7}),
        (["a=t.pb", "set/input_1.pb"], {"a": 7, "b": 6}),
    ],
)
def test_files_find_their_inputs(texts: list[str], want: dict[str, int]) -> None:
    assert read_inputs(texts, inputs(*want)) == want


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["absent.npy"], "cannot read absent.npy: No such file"),
        (["empty.npy"], "empty.npy: it is not a whole"),
        (["cut.npz"], "cut.npz: it is not a whole"),
        (["objects.npy"], "objects.npy: it is not a whole .* of numbers"),
        (["bad.pb"], "bad.pb as an ONNX TensorProto"),
        (["absent.pb"], "cannot read absent.pb: No such file"),
        (["nothing"], "has no input_N.pb"),
        (["c=a.npy"], "neither a file nor one of the inputs 'a', 'b'"),
        (["a=both.npz"], "without 'a='"),
        (["both.npz", "a.npy"], "'a' is given again"),
    ],
)
def test_bad_files(texts: list[str], message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        read_inputs(texts, inputs("a", "b"))


def test_outputs_keep_any_name() -> None:
    outputs = {name: np.array(i) for i, name in enumerate(["file", "allow_pickle", "a/b:0"])}
    write_outputs(Path("out.npz"), outputs)
    with np.load("out.npz") as written:
        assert dict(written) == outputs


def test_float32_stands_in_for_bfloat16() -> None:
    np.save("x.npy", np.float32([1.5, -2]))
    feeds = read_inputs(["x.npy"], [TensorInfo("x", "bfloat16", (2,))])
    assert feeds["x"].dtype.name == "bfloat16"
    write_outputs(Path("out.npz"), feeds)
    with np.load("out.npz") as written:
        np.testing.assert_array_equal(written["x"], np.float32([1.5, -2]), strict=True)


def test_a_float32_too_large_for_bfloat16() -> None:
    np.save("x.npy", np.finfo(np.float32).min)
    with pytest.raises(tw.Error, match="must be bfloat16, which cannot hold"):
        read_inputs(["x.npy"], [TensorInfo("x", "bfloat16", ())])


def test_unwritable_output() -> None:
    with pytest.raises(tw.Error, match=r"cannot write absent/out\.npz"):
        write_outputs(Path("absent/out.npz"), {})
