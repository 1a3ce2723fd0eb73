import ctypes
from pathlib import Path

import numpy as np
import pytest

from tests.runtime.native.probes import Team
from tilewright.dtypes import Array
from tilewright.runtime.host.memory import HUGE_PAGE, view_at


class Slot:
    def __init__(self) -> None:
        self.context = Team(1).context
        self.block = self.context.storages[0]

    def reserve(self, size: int, keep: bool = False) -> int | None:
        return self.context.support.reserve(ctypes.byref(self.block), size, keep)

    def bytes(self, size: int) -> Array:
        return view_at(self.block.data, [size], np.uint8)


def is_mapped(address: int) -> bool:
    lines = Path("/proc/self/maps").read_text().splitlines()
    ranges = (line.split()[0].split("-") for line in lines)
    return any(int(start, 16) <= address < int(end, 16) for start, end in ranges)


@pytest.mark.parametrize("size", [0, 1, 100, 2**20 - 1, 2**20, 5 * 2**20 + 1])
def test_a_block_is_aligned_and_only_grows(size: int) -> None:
    slot = Slot()
    data = slot.reserve(size)
    assert data is not None
    assert data % (HUGE_PAGE if size >= 2**20 else 64) == 0
    assert slot.block.capacity >= size
    slot.bytes(slot.block.capacity)[:] = 1
    assert slot.reserve(size // 2) == slot.reserve(size) == data


def test_keeping_preserves_the_contents_and_doubles() -> None:
    slot = Slot()
    contents = np.random.default_rng(0).integers(0, 256, 6 << 20, np.uint8)
    capacities = set()
    for size in range(4096, contents.size + 1, 4096):
        slot.reserve(size, keep=True)
        slot.bytes(size)[-4096:] = contents[size - 4096 : size]
        capacities.add(slot.block.capacity)
    np.testing.assert_array_equal(slot.bytes(contents.size), contents)
    assert len(capacities) <= 12


def all_memory() -> int:
    return int(Path("/proc/meminfo").read_text().split()[1]) * 1024


# Linux would map all of the memory but 8 MB, though it could never back that.
@pytest.mark.parametrize("size", [-1, -(2**63), 2**63 - 1, 2**45, all_memory() - (8 << 20)])
@pytest.mark.parametrize("keep", [False, True])
def test_a_refusal_leaves_the_block_alone(size: int, keep: bool) -> None:
    slot = Slot()
    data = slot.reserve(100)
    slot.bytes(100)[:] = 7
    assert slot.reserve(size, keep) is None
    assert slot.reserve(100) == data
    assert (slot.bytes(100) == 7).all()


def test_dropping_the_context_frees_its_blocks() -> None:
    slot = Slot()
    data = slot.reserve(64 << 20)
    assert data is not None
    assert is_mapped(data + (32 << 20))
    del slot
    assert not is_mapped(data + (32 << 20))
