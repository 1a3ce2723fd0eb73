"""Inputs, outputs and weights, described alike for models and for libraries."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_LARGEST = 5


@dataclass(frozen=True)
class Described:
    name: str
    dtype: str
    """As NumPy spells it. For a value that is not a tensor, its kind, such as `sequence`."""
    shape: tuple[int | str, ...] | None
    """`None` if not even the rank is known."""


@dataclass(frozen=True)
class Weight(Described):
    elements: int
    bytes: int


@dataclass(frozen=True)
class WeightSummary:
    tensors: int
    elements: int
    bytes: int
    bytes_by_dtype: dict[str, int]
    largest: tuple[Weight, ...]


def summarize_weights(weights: Sequence[Weight]) -> WeightSummary:
    sizes = Counter[str]()
    for weight in weights:
        sizes[weight.dtype] += weight.bytes
    largest = tuple(sorted(weights, key=lambda x: x.bytes, reverse=True)[:_LARGEST])
    elements = sum(weight.elements for weight in weights)
    return WeightSummary(len(weights), elements, sizes.total(), dict(sizes.most_common()), largest)


def open_dimensions(inputs: Iterable[Described]) -> tuple[str, ...]:
    dims = (dim for tensor in inputs for dim in tensor.shape or ())
    return tuple(dict.fromkeys(dim for dim in dims if isinstance(dim, str)))
