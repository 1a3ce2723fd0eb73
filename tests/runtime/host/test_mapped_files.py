import re
from pathlib import Path

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

from tilewright.runtime.host import mapped_files
from tilewright.runtime.host.mapped_files import MappedFile, copy_and_release, release_file_pages


def resident_kilobytes(path):
    maps = Path("/proc/self/smaps").read_text()
    return int(re.search(r"Rss:\s+(\d+)", maps.partition(str(path))[2])[1])


def test_any_view_releases_the_file_and_keeps_its_values(tmp_path):
    np.arange(1 << 18, dtype=np.int32).tofile(path := tmp_path / "data")
    with path.open("rb") as file:
        whole = np.frombuffer(MappedFile(file), np.int32)
    view = as_strided(whole[2:], (2, 3), (4, 8)).T
    assert whole.max() == whole.size - 1
    assert resident_kilobytes(path) == 1024
    release_file_pages(view)
    assert resident_kilobytes(path) == 0
    assert view.tolist() == [[2, 3], [4, 5], [6, 7]]


def test_a_mapping_of_the_users_keeps_its_unsaved_changes(tmp_path):
    np.zeros(4096, np.uint8).tofile(tmp_path / "data")
    private = np.memmap(tmp_path / "data", mode="c")
    private[0] = 1
    release_file_pages(private[:8])
    assert private[0] == 1


@pytest.mark.parametrize(
    "array",
    [
        np.arange(105).reshape(3, 7, 5).transpose(2, 0, 1),
        np.arange(9, dtype=">f4")[::-1],
        np.broadcast_to(np.int8(3), (4, 5)),
        np.zeros((2, 0)),
        np.array(1.5),
    ],
)
def test_a_copy_in_parts_is_whole(array, monkeypatch):
    monkeypatch.setattr(mapped_files, "_PART_BYTES", 8)
    copy = copy_and_release(array)
    assert (copy.shape, copy.tolist()) == (array.shape, array.tolist())
    assert copy.flags.c_contiguous
    assert copy.dtype.isnative
