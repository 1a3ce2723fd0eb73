import re
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright.runtime.host.mapped_files import MappedFile, release_file_pages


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
