import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tilewright.frontend.model.loading import load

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


def heavy_layers():
    """Initializers above and below the size from which they are left in the file."""
    weights = {"w": normal(40, 500), "b": normal(500), "v": normal(500, 41), "c": normal(41)}
    nodes = [node("Gemm", "x w b", "h"), node("Gemm", "h v c", "y")]
    return make_model(nodes, FEED, weights)


@pytest.mark.parametrize("shift", range(4))
def test_large_initializers_are_read_in_place_at_any_alignment(tmp_path, shift):
    model, path = heavy_layers(), tmp_path / "heavy.onnx"
    model.producer_name = "p" * (1 + shift)
    onnx.save(model, path)
    for given in (path, path.read_bytes()):
        source = load(given)
        kept = source.model.graph.initializer
        assert [(x.name, bool(x.raw_data)) for x in kept] == list(zip("wbvc", [False, True] * 2))
        for ours, theirs in zip(kept, model.graph.initializer):
            np.testing.assert_array_equal(source.array(ours), numpy_helper.to_array(theirs))
        assert source.model.graph.node == model.graph.node
        assert source.model.graph.output == model.graph.output


@pytest.mark.parametrize("opt_level", [0, 3])
def test_a_module_outlives_its_file(tmp_path, opt_level):
    onnx.save(heavy_layers(), path := tmp_path / "heavy.onnx")
    lib = tw.compile(path, opt_level=opt_level)
    path.write_bytes(b"")
    assert_close(lib.run(FEED), reference(heavy_layers(), FEED))


def test_a_large_initializer_that_is_cut_or_of_the_wrong_size():
    model = heavy_layers()
    with pytest.raises(tw.Error, match="truncated"):
        tw.compile(model.SerializeToString()[:100_000])
    model.graph.initializer[0].raw_data += bytes(4)
    with pytest.raises(tw.Error, match=r"'w' does not match .* needs 80000 bytes, but is given"):
        tw.compile(model.SerializeToString())
