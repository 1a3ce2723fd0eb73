"""Lets modules that were compiled separately keep one copy of the weights that they both have."""

import weakref
from dataclasses import replace

import numpy as np

from tilewright.dtypes import Array
from tilewright.runtime.host.memory import aligned_copy
from tilewright.runtime.module import Module

_SAMPLES = 256
_IN_USE = weakref.WeakValueDictionary[object, Array]()
"""Weights by their type and a sample of their elements. A module never changes its weights."""


def _key(array: Array) -> object:
    # An odd step does not keep landing on the same column of a packed matrix.
    return array.dtype, array.shape, array.reshape(-1)[:: array.size // _SAMPLES | 1].tobytes()


def _equal_in_use(array: Array) -> Array | None:
    if (known := _IN_USE.get(_key(array))) is None:
        return None
    first, second = (x.reshape(-1).view(np.uint8) for x in (known, array))
    return known if np.array_equal(first, second) else None


def with_shared_weights(module: Module) -> Module:
    """The same module, using the memory of earlier results of this function where it is equal."""
    if module.artifact.levels:  # What it keeps in memory is not its stored weights.
        return module
    pairs = [(own, _equal_in_use(own)) for own in module.artifact.weights]
    saved = sum(own.nbytes for own, known in pairs if known is not None)
    # Weights lie together in large blocks, which a few that are left would keep from being freed.
    few_are_left = 2 * saved > sum(own.nbytes for own, _ in pairs)
    weights = tuple(
        known if known is not None else aligned_copy(own) if few_are_left else own
        for own, known in pairs
    )
    _IN_USE.update((_key(array), array) for array in weights)
    return Module(replace(module.artifact, weights=weights), module.code)
