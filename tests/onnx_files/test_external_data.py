import os

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tilewright.compiler.model_digest import ModelDigest
from tilewright.frontend.model.loading import load
from tilewright.tools.checking.reference import reference_outputs
from tilewright.tools.inspection.model import inspect_model

W, FEED = normal(4), {"x": normal(4, seed=1), "p": np.array(True)}
WANT = [W + FEED["x"]]


def save(path, place="initializer", **entries):
    """A model that adds to its input the data that the entries describe."""
    w = numpy_helper.from_array(W, "w")
    w.ClearField("raw_data")
    w.data_location = onnx.TensorProto.EXTERNAL
    for key, value in ({"location": "w.data"} | entries).items():
        w.external_data.add(key=key, value=value)
    model = make_model([node("Add", "x w", "y")], FEED)
    if place == "initializer":
        model.graph.initializer.append(w)
    elif place == "attribute":
        model.graph.node.insert(0, node("Constant", "", "w", value=w))
    else:
        w.name, outputs = "inner", [helper.make_tensor_value_info("out", w.data_type, [4])]
        branch = helper.make_graph([node("Identity", "inner", "out")], "b", [], outputs, [w])
        model.graph.node.insert(0, node("If", "p", "w", then_branch=branch, else_branch=branch))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(model.SerializeToString())
    return path


def store(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    W.tofile(path)
    return path


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(os.path.relpath(target, path.parent))
    return path


def assert_loads(path):
    assert_close(tw.compile(path).run(FEED), WANT)
    assert_close(list(reference_outputs(load(path, portable=True), FEED).values()), WANT)
    assert ModelDigest(path).still_holds()


def assert_refused(path):
    message = "outside the model's folder"
    with pytest.raises(tw.Error, match=message):
        tw.compile(path)
    with pytest.raises(tw.Error, match=message):
        reference_outputs(load(path, portable=True), FEED)
    with pytest.raises(OSError, match=message):
        ModelDigest(path)
    assert message in inspect_model(path, {}).problem


PLACES = pytest.mark.parametrize("place", ["initializer", "attribute", "subgraph"])


@PLACES
def test_a_link_that_leaves_the_folder(tmp_path, place):
    path = save(tmp_path / "model/m.onnx", place)
    data = store(tmp_path / "model/w.data")
    assert_loads(path)  # It is now in the compile cache, which must not let the link pass.
    link(data, data.rename(tmp_path / "model-private"))
    assert_refused(path)


def test_a_link_to_another_folder(tmp_path):
    link(tmp_path / "model/inner", store(tmp_path / "private/w.data").parent)
    assert_refused(save(tmp_path / "model/m.onnx", location="inner/w.data"))


def test_links_that_stay_inside(tmp_path):
    save(tmp_path / "model/m.onnx")
    link(tmp_path / "model/w.data", store(tmp_path / "model/inner/weights"))
    assert_loads(link(tmp_path / "shortcut", tmp_path / "model") / "m.onnx")


def test_a_loop_of_links(tmp_path):
    link(tmp_path / "w.data", tmp_path / "w.data")
    with pytest.raises(tw.Error, match=r"cannot read .* symbolic links"):
        tw.compile(save(tmp_path / "m.onnx"))


@PLACES
def test_hugging_faces_cache(tmp_path, place):
    link(tmp_path / "snapshots/v1/w.data", store(tmp_path / "blobs/2"))
    assert_loads(link(tmp_path / "snapshots/v1/m.onnx", save(tmp_path / "blobs/1", place)))


@pytest.mark.parametrize("shared", ["model", "data", "model data"])
def test_a_cache_whose_repositories_share_their_files(tmp_path, shared):
    repository, common = tmp_path / "hub/models--a--b", tmp_path / "hub/blobs"
    blobs = {"model": save(repository / "blobs/1"), "data": store(repository / "blobs/2")}
    for name in shared.split():
        (common / name[:2]).mkdir(parents=True)
        link(blobs[name], blobs[name].rename(common / name[:2] / name))
    path = link(repository / "snapshots/v1/m.onnx", blobs["model"])
    data = link(repository / "snapshots/v1/w.data", blobs["data"])
    assert_refused(path)
    (common / ".huggingface-shared-blobs").touch()
    assert_loads(path)
    data.unlink()
    link(data, store(tmp_path / "hub/private"))
    assert_refused(path)


def test_a_length_of_zero_is_one_that_is_not_given(tmp_path):
    store(tmp_path / "w.data")
    assert_loads(save(tmp_path / "m.onnx", length="0"))
