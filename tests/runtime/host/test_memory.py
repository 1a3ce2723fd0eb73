import itertools

import numpy as np
import pytest

from tilewright.dtypes import Array
from tilewright.runtime.host.memory import HUGE_PAGE, Recycler, address, aligned_empty, as_aligned

BYTE = np.dtype("uint8")


def test_address_agrees_with_numpy() -> None:
    array = np.arange(24).reshape(4, 6)
    for view in (array, array[1:, 2::2], array[::-1], array[2, 3, ...]):
        assert address(view) == view.ctypes.data


@pytest.mark.parametrize("shape", [(), (3,), (100, 101), (1100, 1000)])
def test_arrays_are_aligned_and_apart(shape: tuple[int, ...]) -> None:
    arrays = [aligned_empty(shape, "float32") for _ in range(3)]
    assert all(a.shape == shape and a.flags.carray and address(a) % 64 == 0 for a in arrays)
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))


def test_weights_fill_huge_pages() -> None:
    assert address(aligned_empty([5 << 20], BYTE)) % HUGE_PAGE == 0
    arrays = [aligned_empty([100_000], BYTE) for _ in range(20)]
    gaps = np.diff([address(array) for array in arrays])
    assert (gaps != 100_032).sum() <= 1  # One may have begun a new slab.


def test_as_aligned_copies_only_when_it_must() -> None:
    good = aligned_empty([40], "float32")
    good[:] = np.arange(40)
    assert as_aligned(good) is good
    for bad in (good[1:], good[::2], good.astype(">f4")):
        copy = as_aligned(bad)
        assert (address(copy) % 64, copy.dtype, copy.tolist()) == (0, good.dtype, bad.tolist())


def marked(recycler: Recycler, size: int, mark: int) -> Array:
    """Fresh pages hold zeros, so a mark that is found later shows that they were used again."""
    array = recycler.empty([size], BYTE, size)
    array[:] = mark
    return array


def test_dropped_outputs_are_recycled_even_as_they_grow() -> None:
    recycler = Recycler()
    held = marked(recycler, 100_000, 1)
    held = marked(recycler, 101_000, 2)
    assert recycler.empty([102_000], BYTE, 102_000)[0] == 1
    assert (held == 2).all()


@pytest.mark.parametrize(
    "keep",
    [lambda a: a, lambda a: a[5:][::2], lambda a: a.view("int8").T, memoryview, np.from_dlpack],
)
def test_any_view_keeps_its_pages_from_being_recycled(keep) -> None:
    recycler = Recycler()
    kept = keep(marked(recycler, 100_000, 1))
    for _ in range(3):
        marked(recycler, 100_000, 2)
    assert (np.asarray(kept) == 1).all()


def test_a_small_output_does_not_take_a_large_block() -> None:
    recycler = Recycler()
    marked(recycler, 1_000_000, 1)
    assert recycler.empty([100_000], BYTE, 100_000)[0] == 0
