"""A product with an open number of rows has a schedule for each range of them."""

import pytest

import tilewright as tw
from tests.models import assert_close, check, make_model, node, normal, reference


@pytest.mark.cuda
def test_the_host_picks_one_variant_and_all_share_the_weight(launched):
    nodes = [node("MatMul", "x w", "a"), node("Add", "a bias", "y")]
    weights = {"w": normal(64, 128), "bias": normal(128)}
    model = make_model(nodes, {"x": ("batch", "length", 64)}, weights)
    lib = tw.compile(model, "cuda -num-cores=8")
    assert sum(x.numpy().size for x in lib.get_params().values()) == 64 * 128 + 128
    ran = []
    for sizes in [(0, 3), (1, 1), (1, 2), (4, 181), (5, 145)]:
        feeds = {"x": normal(*sizes, 64)}
        assert_close(lib.run(feeds), reference(model, feeds))
        ran.append(list(launched()))
    none, one, few, most_of_few, many = ran
    assert none == []
    assert few == most_of_few
    functions = {*one, *few, *many}
    assert len(functions) == 3
    for text in lib.get_source().split("__global__")[1:]:
        is_used = any(f"{name}(" in text for name in functions)
        assert ("const long long" not in text) == is_used


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.parametrize("kept", [1, 3])
def test_the_last_rows_of_an_open_number(kept):
    nodes = [node("Slice", "x start end", "last"), node("MatMul", "last w", "y")]
    weights = {"start": [-kept], "end": [1 << 62], "w": normal(64, 40)}
    feeds = [{"x": normal(rows, 64)} for rows in (0, 1, 5)]
    check(make_model(nodes, {"x": ("n", 64)}, weights), *feeds, target="cuda", opt_levels=[3])


@pytest.mark.cuda
@pytest.mark.slow
def test_patches_of_a_channels_first_image_are_read_in_whole_sectors(launched):
    nodes = [node("Conv", "x w", "y", strides=[8, 8])]
    model = make_model(nodes, {"x": ("n", 3, 64, 64)}, {"w": normal(32, 3, 8, 8)})
    check(model, {"x": normal(2, 3, 64, 64)}, target="cuda", opt_levels=[3])
    assert max(launched().values(), key=lambda x: x.traffic).used_share == 1
