import onnx
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference

FEED = {"x": normal(2, 40)}


def layer():
    nodes = [node("MatMul", "x w", "h"), node("Add", "h b", "y")]
    return make_model(nodes, FEED, {"b": normal(30), "w": normal(40, 30)})


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    path = tmp_path / "model" / "layer.onnx"
    onnx.save(layer(), path, save_as_external_data=True, location="layer.data", size_threshold=0)
    return path


def test_every_form_of_a_model_gives_the_same_answer(path):
    for model in (path, str(path), layer().SerializeToString()):
        assert_close(tw.compile(model).run(FEED), reference(layer(), FEED))


def test_external_data_in_a_file_for_each_tensor(tmp_path):
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(layer(), tmp_path / "layer.onnx", save_as_external_data=True, **options)
    assert_close(tw.compile(tmp_path / "layer.onnx").run(FEED), reference(layer(), FEED))


def test_a_module_outlives_its_external_data(path):
    lib = tw.compile(path, opt_level=0)
    path.with_suffix(".data").write_bytes(b"")
    assert_close(lib.run(FEED), reference(layer(), FEED))


def test_external_data_needs_the_path(path):
    with pytest.raises(tw.Error, match=r"'layer.data'; pass the model's path"):
        tw.compile(path.read_bytes())
