"""The commands, on a model with states."""

import onnx

from tests import stateful


def test_compile_inspect_run_and_check(tilewright):
    onnx.save(stateful.window().model, "window.onnx")
    tilewright("compile window.onnx --state old=new -o window.tar")
    line = "state old from new: float32[2, past], grows along axis 1, in two buffers that swap"
    assert line in tilewright("inspect window.tar --dim past=4")
    assert "output y" in tilewright("run window.tar")
    assert "states [1]" in tilewright("compile window.onnx --state old=new --emit relax")
    assert "takes no states" in tilewright("check window.onnx --library window.tar", status=1)
    assert "give --state when compiling" in tilewright("run window.tar --state a=b", status=1)
    assert "write INPUT=OUTPUT" in tilewright("run window.onnx --state old", status=1)
