"""Seeded inputs that most models accept, made from nothing but their declared types."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.program.program import TensorInfo
from tilewright.runtime.tensors.signature import check_shape

Shapes = Mapping[str, Sequence[int | None]]

# The default sizes of an open leading dimension, and of any other. 32 is a short text, and enough
# for an image to be halved five times.
_BATCH, _LENGTH = 1, 32


def random_inputs(
    inputs: Sequence[TensorInfo], shapes: Shapes, dims: Mapping[str, int], seed: int
) -> dict[str, Array]:
    """`shapes` and `dims` choose the sizes of open dimensions, by input and by name."""
    sizes = open_sizes(inputs, shapes, dims)
    random = np.random.default_rng(seed)
    feeds: dict[str, Array] = {}
    for info in inputs:
        shape = tuple(dim if isinstance(dim, int) else sizes[str(dim)] for dim in info.shape)
        try:
            values = _values(info, shape, random)
            feeds[info.name] = np.asarray(values, dtypes.to_numpy(info.dtype))
        except (MemoryError, ValueError):
            raise Error(
                f"input '{info.name}' of shape {list(shape)} does not fit in memory; choose "
                "smaller dimensions"
            ) from None
    return feeds


def _values(info: TensorInfo, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if "mask" in info.name.lower():
        return np.ones(shape, np.int8)  # A random mask might hide a whole row.
    if info.dtype in dtypes.FLOATS:
        return random.standard_normal(shape, np.float32)
    # Wide integers are mostly indices, and 0 and 1 are in range for nearly any table.
    return random.integers(0, 128 if info.dtype in dtypes.BYTES else 2, shape)


def open_sizes(
    inputs: Sequence[TensorInfo], shapes: Shapes, dims: Mapping[str, int]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for info in inputs:
        for axis, dim in enumerate(info.shape):
            if isinstance(dim, str):
                sizes.setdefault(dim, _LENGTH if axis else _BATCH)
    if unknown := dims.keys() - sizes.keys():
        raise Error(f"--dim names '{min(unknown)}', but the open dimensions are {list(sizes)}")
    chosen = dict(dims)
    declared = {info.name: info for info in inputs}
    for name, shape in shapes.items():
        if name not in declared:
            raise Error(f"--input-shape names '{name}', but the inputs are {list(declared)}")
        info = declared[name]
        known = [dim if isinstance(dim, int) else 0 for dim in info.shape] + [0] * len(shape)
        check_shape(info, tuple(k if size is None else size for size, k in zip(shape, known)))
        for dim, size in zip(info.shape, shape):
            if isinstance(dim, str) and size is not None and chosen.setdefault(dim, size) != size:
                raise Error(f"dimension '{dim}' is given as {chosen[dim]} and {size}; choose one")
    return sizes | chosen
