import numpy as np
import pytest

import tilewright as tw
from tilewright import dtypes
from tilewright.runtime.program.program import TensorInfo
from tilewright.tools.random_inputs import random_inputs

TEXT = [
    TensorInfo("ids", "int64", ("batch", "length")),
    TensorInfo("attention_mask", "int64", ("batch", "length")),
    TensorInfo("states", "float32", ("length", 4)),
]


@pytest.mark.parametrize(
    ("shapes", "dims", "batch", "length"),
    [
        ({}, {}, 1, 32),
        ({}, {"length": 0}, 1, 0),
        ({"ids": (3, None)}, {}, 3, 32),
        ({"states": (5, None)}, {"batch": 2}, 2, 5),
    ],
)
def test_a_dimension_has_one_size_in_every_input(shapes, dims, batch, length) -> None:
    feeds = random_inputs(TEXT, shapes, dims, seed=0)
    assert [x.shape for x in feeds.values()] == [(batch, length), (batch, length), (length, 4)]


def test_indices_are_small_and_masks_hide_nothing() -> None:
    feeds = random_inputs(TEXT, {}, {}, seed=0)
    assert set(feeds["ids"].flat) == {0, 1}
    assert feeds["attention_mask"].all()


def test_the_seed_decides_the_values() -> None:
    first, again, other = (random_inputs(TEXT, {}, {}, seed)["states"] for seed in (1, 1, 2))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_scalars_of_every_type(dtype: str) -> None:
    value = random_inputs([TensorInfo("x", dtype, ())], {}, {}, seed=0)["x"]
    assert (type(value), value.dtype.name, value.shape) == (np.ndarray, dtype, ())


@pytest.mark.parametrize(
    ("shapes", "dims", "message"),
    [
        ({}, {"width": 3}, "'width'.*'batch', 'length'"),
        ({"image": (1,)}, {}, "'image'.*'ids'"),
        ({"ids": (1, 2, 3)}, {}, "'ids'.*rank 3"),
        ({"states": (1, 5)}, {}, "'states'.*size 5 on axis 1"),
        ({"ids": (1, 2), "states": (3, 4)}, {}, "'length' is given as 2 and 3"),
        ({}, {"length": 10**20}, "does not fit in memory"),
    ],
)
def test_sizes_that_cannot_be(shapes, dims, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        random_inputs(TEXT, shapes, dims, seed=0)
