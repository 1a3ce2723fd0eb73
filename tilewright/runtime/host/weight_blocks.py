"""A program's weights in one block, which is laid out alike in memory and in a file."""

import math
from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.host.memory import aligned_empty
from tilewright.runtime.program.program import WeightInfo

WEIGHT_ALIGNMENT = 64


def weight_size(weight: WeightInfo) -> int:
    return math.prod(weight.shape) * dtypes.itemsize(weight.dtype)


def weight_offsets(weights: Sequence[WeightInfo]) -> list[int]:
    """Where each weight starts in the block, and last where the block ends."""
    offsets = [0]
    for size in map(weight_size, weights):
        offsets.append(offsets[-1] + size + -size % WEIGHT_ALIGNMENT)
    return offsets


def empty_weights(infos: Sequence[WeightInfo]) -> tuple[Array, tuple[Array, ...]]:
    """A new block of bytes, and the weights that lie in it."""
    *offsets, total = weight_offsets(infos)
    block = aligned_empty((total,), np.uint8, shared=False)
    return block, tuple(
        block[at : at + weight_size(info)].view(dtypes.to_numpy(info.dtype)).reshape(info.shape)
        for at, info in zip(offsets, infos)
    )
