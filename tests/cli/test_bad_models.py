"""Each bad model gets the same short message from `tw.compile` and from the command line."""

import gzip
import io
import os
import pickle
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import safetensors.numpy
from onnx import TensorProto, helper

import tilewright as tw
from tests.models import make_model, node, normal

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 4800\n"


def layer(*more: onnx.NodeProto) -> onnx.ModelProto:
    model = make_model([node("MatMul", "x w", "y")], {"x": (2, 40)}, {"w": normal(40, 30)})
    if more:
        model.graph.node[0].output[0] = "h"
        model.graph.node.extend(more)
    return model


@pytest.fixture
def refused(tilewright):
    def check(message: str, content: bytes | onnx.ModelProto | None = None, path="bad.onnx"):
        if content is not None:
            data = content if isinstance(content, bytes) else content.SerializeToString()
            Path(path).write_bytes(data)
        with pytest.raises(tw.Error, match=message) as error:
            tw.compile(path)
        for line in (f"compile {path} -o out.tar", f"run {path}"):
            assert tilewright(line, status=1) == f"error: {error.value}\n"
        assert len(str(error.value)) < 250
        assert not Path("out.tar").exists()

    return check


def checkpoint() -> bytes:
    with zipfile.ZipFile(data := io.BytesIO(), "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"weight": [1.0]}, 2))
    return data.getvalue()


OTHER_FILES = {
    "empty": (b"", "is empty"),
    "pointer": (POINTER, "Git LFS pointer.*git lfs pull"),
    "pointer from Windows": (b"\xef\xbb\xbf" + POINTER.replace(b"\n", b"\r\n"), "Git LFS pointer"),
    "checkpoint": (checkpoint(), "PyTorch checkpoint.*torch.onnx.export"),
    "old checkpoint": (pickle.dumps(0x1950A86A20F9469CFC6C, 2), "PyTorch checkpoint"),
    "pickle": (pickle.dumps({"weight": [1.0]}), "a pickle"),
    "safetensors": (safetensors.numpy.save({"w": normal(2)}), "weights but no graph"),
    "gzip": (gzip.compress(layer().SerializeToString()), "unpack it"),
    "page": (b"\n\n<!DOCTYPE html>\n<html>", "web page"),
    "text": (onnx.printer.to_text(layer()).encode(), "text form"),
    "json": (onnx.serialization.registry.get("json").serialize_proto(layer()), "text form"),
    "keras": (b"\x89HDF\r\n\x1a\n", "HDF5"),
    "gguf": (b"GGUF\x03\0\0\0", "GGUF"),
    "tflite": (b"\x1c\0\0\0TFL3", "TensorFlow Lite"),
    "ort": (b"\x14\0\0\0ORTM", "ONNX Runtime's own format"),
    "library": (b"\x7fELF\x02\x01", "tw.load_module"),
    "zeros": (bytes(4096), "not an ONNX model"),
    "noise": (np.random.default_rng(0).bytes(4096), "not an ONNX model"),
}


@pytest.mark.parametrize("kind", OTHER_FILES)
def test_a_file_of_another_kind(refused, kind):
    content, message = OTHER_FILES[kind]
    refused(f"^'bad.onnx' .*{message}", content)
    with pytest.raises(tw.Error, match=f"^the model .*{message}"):
        tw.compile(content)


def test_a_file_that_cannot_be_read(refused):
    refused("cannot read the model 'bad.onnx': No such file")
    os.mkdir("bad.onnx")
    refused("cannot read the model 'bad.onnx': Is a directory")


def test_a_file_too_large_for_onnx_is_not_read(refused):
    with open("bad.onnx", "wb") as file:
        file.truncate(1 << 40)
    refused("more than the 2 GB .* pass the .onnx file beside it")


def test_a_file_that_is_cut_anywhere(refused):
    data = make_model([node("Add", "x w", "y")], {"x": (2,)}, {"w": normal(2)}).SerializeToString()
    refused("is truncated", data[: len(data) // 2])
    for length in range(len(data)):
        with pytest.raises(tw.Error, match="truncated"):
            tw.compile(data[:length])


def external(**entries: object) -> onnx.ModelProto:
    model = layer()
    (tensor,) = model.graph.initializer
    Path("w.data").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in ({"location": "w.data"} | entries).items():
        tensor.external_data.add(key=key, value=str(value))
    return model


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read 'w.data', the data of tensor 'w': No such file"),
        (b"", "tensor 'w' is short: 'w.data' has 0 of its 4800 bytes"),
        (bytes(4796), "tensor 'w' is short: 'w.data' has 4796 of its 4800 bytes"),
        (POINTER, "'w.data', the data of tensor 'w', is a Git LFS pointer"),
    ],
    ids=["missing", "empty", "short", "pointer"],
)
def test_external_data_that_is_not_all_there(refused, content, message):
    model = external()
    os.remove("w.data")
    if content is not None:
        Path("w.data").write_bytes(content)
    refused(message, model)


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ({"offset": 4}, "is short"),
        ({"offset": 1 << 70}, "is short"),
        ({"offset": -4800}, "from offset -4800"),
        ({"offset": "start"}, "does not match its shape"),
        ({"length": 4796}, "needs 4800 bytes, but is given 4796"),
        ({"location": "w\0.data"}, "cannot read"),
        ({"location": ""}, "does not say which file"),
    ],
)
def test_external_data_that_is_described_wrongly(refused, entries, message):
    refused(message, external(**entries))


@pytest.mark.parametrize("location", ["../w.data", "inner/../../w.data", "{folder}/w.data"])
def test_external_data_outside_the_models_folder(refused, tmp_path, location):
    os.makedirs("model/inner")
    model = external(location=location.format(folder=tmp_path))
    refused("tensor 'w' .* outside the model's folder", model, "model/bad.onnx")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"raw_data": bytes(4796)}, r"does not match its shape \[40, 30\]"),
        ({"raw_data": bytes(4801)}, "does not match its shape"),
        ({"raw_data": bytes(9600)}, "does not match its shape"),
        ({"float_data": [1.0]}, "does not match its shape"),
        ({"int64_data": [1] * 1200}, "does not match its shape"),
        ({}, "does not match its shape"),
        ({"dims": [40, -30], "raw_data": bytes(4800)}, "negative dimension"),
        ({"dims": [40, 1 << 60]}, r"more than 2\^48 elements"),
        ({"data_type": 0}, "element type UNDEFINED"),
        ({"data_type": 999}, "element type 999"),
    ],
)
def test_a_tensor_whose_data_does_not_match(refused, fields, message):
    model, usual = layer(), {"name": "w", "dims": [40, 30], "data_type": TensorProto.FLOAT}
    model.graph.initializer[0].CopyFrom(TensorProto(**usual | fields))
    refused(f"tensor 'w' .*{message}", model)


def branch(*nodes: onnx.NodeProto) -> dict[str, onnx.GraphProto]:
    graph = helper.make_graph(nodes, "branch", [], [onnx.ValueInfoProto(name=nodes[-1].output[0])])
    return {"then_branch": graph, "else_branch": graph}


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("Add", "h y", "y")], "a cycle through Add node 'Add_y'"),
        ([node("Add", "h y", "a"), node("Neg", "a", "y")], "a cycle through"),
        ([node("If", "h", "y", **branch(node("Neg", "y", "z")))], "a cycle through If node"),
        ([node("Neg", "h", "x"), node("Neg", "x", "y")], "'x', which is an input or an init"),
        ([node("Softmax", "h", "y", axis=2)], "'Softmax_y': axis 2 is out of range for rank 2"),
        ([node("Concat", "h h", "y", axis=-(1 << 63))], "'Concat_y': axis .* is out of range"),
        ([node("ArgMax", "h", "y", keepdims=2)], "'ArgMax_y': .*'keepdims' is 2, but must be 0 or"),
        ([node("Conv", "h h", "y", kernel_shape=[-3])], "'Conv_y': .*'kernel_shape' has -3, but"),
        ([node("Softmax", "h", "y", axis="last")], "'Softmax_y': the attribute 'axis' has the"),
    ],
)
def test_a_graph_that_is_not_valid(refused, nodes, message):
    refused(message, layer(*nodes))


def test_two_inputs_of_one_name(refused):
    model = layer()
    model.graph.input.append(model.graph.input[0])
    refused("more than one input named 'x'", model)


def test_the_process_prints_one_line_and_fails(tmp_path):
    (tmp_path / "bad.onnx").write_bytes(POINTER)
    command = [sys.executable, "-c", "from tilewright.cli.main import main; main()", "run"]
    done = subprocess.run([*command, tmp_path / "bad.onnx"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert re.fullmatch(r"error: .*Git LFS pointer.*\n", done.stderr)
