"""Models as exporters and editors leave them run from Python and from the command line."""

import os
import threading
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tests.models import assert_close, describe, make_model, node, normal

X, W, B = normal(3, 40), normal(40, 30), normal(30)


def layer() -> onnx.ModelProto:
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "s"), node("Relu", "s", "y")]
    return make_model(nodes, {"x": ("n", 40)}, {"w": W, "b": B})


@pytest.fixture
def runs(tilewright):
    def check(model: bytes | onnx.ModelProto | None, path="untidy.onnx"):
        if model is not None:
            Path(path).write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
        want = [np.maximum(X @ W + B, 0)]
        lib = tw.compile(path)
        assert_close(lib.run({lib.inputs[0].name: X}), want)
        np.save("x.npy", X)
        tilewright("run -i x.npy -o y.npz", path)
        with np.load("y.npz") as outputs:
            assert_close(list(outputs.values()), want)
        return lib

    return check


def test_initializers_that_are_also_inputs(runs):
    model = layer()
    model.graph.input.insert(0, describe("w", W))
    model.graph.input.append(describe("b", ("int64", ("wrong", 7))))
    assert [x.name for x in runs(model).inputs] == ["x"]


def test_no_value_info(runs):
    model = layer()
    del model.graph.value_info[:]
    model.graph.output[0].ClearField("type")
    runs(model)


def test_wrong_value_info(runs):
    model = layer()
    for value in (*model.graph.value_info, *model.graph.output):
        value.CopyFrom(describe(value.name, ("int8", (5, 5, 5))))
    model.graph.value_info.extend([describe("absent", (1,)), describe("x", (1,))])
    runs(model)


@pytest.mark.parametrize(
    "fields", [{}, {"dim_value": -1}, *({"dim_param": x} for x in ("", "?", "-1", "None"))]
)
def test_unnamed_dimensions_are_open_and_independent(runs, fields):
    model = layer()
    for dim in model.graph.input[0].type.tensor_type.shape.dim:
        dim.CopyFrom(onnx.TensorShapeProto.Dimension(**fields))
    runs(model)


def test_nodes_that_are_unsorted_or_unused(runs):
    model = layer()
    model.graph.node.extend([node("NoSuchOperator", "h nothing", "u"), node("Neg", "v", "v")])
    model.graph.node.reverse()
    runs(model)


def test_unused_initializers_are_not_read(runs):
    model = layer()
    words = helper.make_tensor("words", TensorProto.STRING, [1], [b"cat"])
    lost = TensorProto(name="lost", data_type=1, dims=[9], data_location=TensorProto.EXTERNAL)
    lost.external_data.add(key="location", value="lost.data")
    model.graph.initializer.extend([words, lost])
    runs(model)


@pytest.mark.parametrize("flat", [True, False])
def test_a_sparse_initializer(flat):
    places = np.int64([[0, 1], [1, 2]])
    indices = numpy_helper.from_array(places @ [3, 1] if flat else places)
    values = numpy_helper.from_array(np.float32([5, 7]), "w")
    model = make_model([node("Add", "x w", "y")], {"x": (1,)})
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [2, 3]))
    assert tw.compile(model).run({"x": np.float32([1])})[0].tolist() == [[1, 6, 1], [1, 1, 8]]
    model.graph.sparse_initializer[0].dims[0] = 1
    with pytest.raises(tw.Error, match="the indices of sparse tensor 'w' do not match"):
        tw.compile(model)


def test_any_byte_but_zero_is_true():
    model = make_model([node("Not", "w", "y")], {}, {"w": [True] * 3})
    model.graph.initializer[0].raw_data = bytes([0, 2, 255])
    assert tw.compile(model, opt_level=0).run({})[0].tolist() == [True, False, False]


@pytest.mark.parametrize("name", ["a b'c\"$(d);*\n-é模型🙂", os.fsdecode(b"caf\xe9"), "-o"])
def test_any_characters_in_paths(runs, tilewright, name):
    os.mkdir(name)
    model, location = layer(), name.encode(errors="replace").decode() + ".data"
    for tensor in model.graph.initializer:
        with open(Path(name, location), "ab") as file:
            file.write(b"?")  # Nothing says that an offset is aligned.
            onnx.external_data_helper.set_external_data(tensor, location, file.tell())
            file.write(tensor.raw_data)
        tensor.ClearField("raw_data")
    path = f"./{name}/{name}"
    runs(model, f"{path}.onnx")
    for suffix in (".tar", ".so"):
        tilewright("compile", f"{path}.onnx", "-o", path + suffix)
        assert_close(tw.load_module(path + suffix).run({"x": X}), [np.maximum(X @ W + B, 0)])


def test_files_that_are_links_into_a_download_cache(runs):
    os.mkdir("blobs")
    os.mkdir("snapshot")
    onnx.save(layer(), "blobs/m.onnx", save_as_external_data=True, location="m.data")
    for name in ("m.onnx", "m.data"):
        os.symlink(f"../blobs/{name}", f"snapshot/{name}")
    runs(None, "snapshot/m.onnx")


def test_a_model_from_a_pipe(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    writer = threading.Thread(target=pipe.write_bytes, args=[layer().SerializeToString()])
    writer.start()
    assert_close(tw.compile(pipe).run({"x": X}), [np.maximum(X @ W + B, 0)])
    writer.join()


def test_names_in_a_function_that_are_not_utf8():
    model = make_model([node("Neg", "x", "y")], {"x": (1,)})
    body = helper.make_function("", "Outer", ["x~"], ["x~"], [], model.opset_import)
    model.functions.append(body)
    model.graph.node[0].op_type = "Outer"
    lib = tw.compile(model.SerializeToString().replace(b"~", b"\xe9"))
    assert lib.run({"x": [2.0]})[0].tolist() == [2]


def test_names_that_are_not_utf8(runs):
    nodes = [node("MatMul", "x~ w~", "h~"), node("Add", "h~ b", "s"), node("Relu", "s", "y~")]
    weights = {"w~": np.zeros_like(W), "b": np.zeros_like(B)}
    data = make_model(nodes, {"x~": ("n~", 40)}, weights).SerializeToString()
    model = onnx.ModelProto.FromString(data.replace(b"~", "é".encode("cp1252")))
    for tensor, array in zip(model.graph.initializer, (W, B)):
        tensor.raw_data = array.tobytes()
    (x,) = runs(model).inputs
    assert (x.name, x.shape[0]) == ("x\\xe9", "n\\xe9")
