import zlib

import numpy as np
import pytest

from tilewright.runtime.files.checksums import read_with_crc

DATA = np.random.default_rng(0).bytes(9 << 20)


@pytest.fixture
def descriptor(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    (tmp_path / "data").write_bytes(DATA)
    with (tmp_path / "data").open("rb") as file:
        yield file.fileno()


@pytest.mark.parametrize("size", [0, 1, 4 << 20, (4 << 20) + 1, len(DATA) - 7])
def test_the_parts_add_up_to_the_checksum_of_the_whole(descriptor, size):
    want, got = DATA[7 : 7 + size], bytearray(size)
    assert read_with_crc(descriptor, 7, size) == zlib.crc32(want)
    assert read_with_crc(descriptor, 7, size, memoryview(got)) == zlib.crc32(want)
    assert got == want


def test_a_file_that_ends_early(descriptor):
    with pytest.raises(EOFError):
        read_with_crc(descriptor, 1, len(DATA))
