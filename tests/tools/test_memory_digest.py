import numpy as np
import pytest

from tilewright.tools.memory_digest import memory_digest


@pytest.mark.parametrize(("skipped", "size"), [(0, 100), (0, 1 << 16), (3, 70_001)])
def test_every_byte_counts_and_no_other(skipped, size):
    block = np.random.default_rng(0).integers(0, 256, skipped + size + 8, np.uint8)
    start = block.ctypes.data + skipped
    before = memory_digest(start, size)
    for at in (*range(20), *range(20, size, 97), *range(len(block) - 30, len(block))):
        block[at] ^= 1 << at % 8
        assert (memory_digest(start, size) != before) == (skipped <= at < skipped + size)
        block[at] ^= 1 << at % 8


def test_changes_that_keep_a_plain_sum_are_seen():
    weights = np.random.default_rng(0).standard_normal((32, 1024), np.float32)
    digests = set()
    for values in (weights.copy(), -weights, weights[::-1].copy(), weights[:, ::-1].copy()):
        weights[:] = values
        digests.add(memory_digest(weights.ctypes.data, weights.nbytes))
    assert len(digests) == 4
