import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from tests.models import make_model, node, normal
from tilewright.compiler import model_digest
from tilewright.compiler.model_digest import ModelDigest


def nested() -> onnx.ModelProto:
    """It has one tensor as an initializer, and one in an attribute within a branch."""
    constant = node("Constant", "", "c", value=numpy_helper.from_array(normal(4), "inner"))
    branch = helper.make_graph([constant], "branch", [], [onnx.ValueInfoProto(name="c")])
    nodes = [node("If", "p", "b", then_branch=branch, else_branch=branch), node("Add", "b w", "y")]
    return make_model(nodes, {"p": ("bool", ())}, {"w": normal(4, seed=1)})


def test_the_table_matches_the_schema():
    for message, ways in model_digest._WAYS_TO_DATA.items():
        fields = getattr(onnx, message).DESCRIPTOR.fields
        kinds = {field.number: field.message_type.name for field in fields if field.message_type}
        assert ways.items() <= kinds.items()
        assert {n for n, kind in kinds.items() if kind in model_digest._WAYS_TO_DATA} <= ways.keys()


@pytest.mark.parametrize(
    "form", [lambda m: m, lambda m: m.SerializeToString()], ids=["proto", "bytes"]
)
def test_follows_the_content(form):
    models = [nested() for _ in range(5)]
    models[2].graph.initializer[0].raw_data = normal(4, seed=2).tobytes()
    models[3].graph.node[1].op_type = "Sub"
    models[4].opset_import[0].version = 17
    digests = [ModelDigest(form(model)).value for model in models]
    assert digests[0] == digests[1]
    assert len(set(digests)) == 4


@pytest.mark.parametrize("file", ["w", "inner"])
def test_follows_external_data(tmp_path, file):
    path = tmp_path / "model.onnx"
    options = {"all_tensors_to_one_file": False, "size_threshold": 0, "convert_attribute": True}
    onnx.save(nested(), path, save_as_external_data=True, **options)
    before = ModelDigest(path)
    value = before.value
    assert before.still_holds()
    (tmp_path / file).write_bytes(np.ones(9, np.float32).tobytes())
    assert not before.still_holds()
    assert ModelDigest(path).value != value


def test_a_write_that_restores_the_date_is_noticed(tmp_path):
    onnx.save(nested(), path := tmp_path / "model.onnx")
    digest, status = ModelDigest(path), path.stat()
    while path.stat().st_ctime_ns == status.st_ctime_ns:  # The file system's clock is coarse.
        path.write_bytes(path.read_bytes())
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert not digest.still_holds()


@pytest.mark.parametrize("data", [b"", b"\x0f", b"\x3a\xff"])
def test_refuses_what_is_not_binary_onnx(tmp_path, data):
    (tmp_path / "model.onnx").write_bytes(data)
    with pytest.raises(ValueError, match=r"empty|protobuf"):
        ModelDigest(tmp_path / "model.onnx")


def test_a_byte_in_any_part_of_a_large_model_counts(tmp_path):
    weights = {"w": np.zeros(9 << 18, np.float32)}
    data = make_model([node("Add", "x w", "y")], {"x": (1,)}, weights).SerializeToString()
    digests = {ModelDigest(data).value}
    places = [4096, (256 << 10) - 1, 256 << 10, (4 << 20) - 1, 4 << 20, len(data) - 4096]
    for at in places:
        (tmp_path / "model.onnx").write_bytes(changed := data[:at] + b"\1" + data[at + 1 :])
        assert ModelDigest(tmp_path / "model.onnx").value == ModelDigest(changed).value
        digests.add(ModelDigest(changed).value)
    assert len(digests) == len(places) + 1
