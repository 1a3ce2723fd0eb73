"""Finds the ranks that a model accepts for the inputs that declare none, by trying them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import islice, product
from typing import TypeVar

import onnx

from tilewright.errors import Error
from tilewright.frontend.model.ordering import label, needed_nodes
from tilewright.frontend.signature import InputShapes

T = TypeVar("T")

# The commonest come first, since the first that suits the model becomes its function `main`.
_RANKS = (2, 3, 4, 1, 0, 5)
_MOST_TRIED = len(_RANKS) ** 3  # Every combination for three inputs.
_MOST_COMPILED = 16  # Each is a copy of the model's code.


def _combinations(count: int) -> Iterator[tuple[int, ...]]:
    """Equal ranks come first."""
    yield from ((rank,) * count for rank in _RANKS)
    mixed = (x for x in islice(product(_RANKS, repeat=count), _MOST_TRIED) if len(set(x)) > 1)
    yield from sorted(mixed, key=lambda ranks: sum(map(_RANKS.index, ranks)))


def suitable_ranks(
    graph: onnx.GraphProto,
    names: Sequence[str],
    input_shapes: InputShapes,
    attempt: Callable[[InputShapes], T],
) -> Iterator[tuple[tuple[int, ...], T]]:
    """The ranks for the named inputs with which `attempt` succeeds, and its results."""
    errors: dict[tuple[int, ...], Error] = {}
    found = 0
    for ranks in _combinations(len(names)):
        shapes = {name: [None] * rank for name, rank in zip(names, ranks, strict=True)}
        try:
            result = attempt({**input_shapes, **shapes})
        except Error as error:
            errors[ranks] = error.with_traceback(None)
            continue
        yield ranks, result
        if (found := found + 1) == _MOST_COMPILED:
            return
    if not found:
        raise _refusal(graph, names, errors)


def _refusal(
    graph: onnx.GraphProto, names: Sequence[str], errors: dict[tuple[int, ...], Error]
) -> Error:
    """Reports the attempt that got furthest."""
    positions = {label(node): k for k, node in enumerate(needed_nodes(graph))}
    ranks, error = max(errors.items(), key=lambda x: positions.get(str(x[1]).split(": ")[0], -1))
    if len(set(map(str, errors.values()))) == 1:  # The ranks have nothing to do with it.
        return error
    tried = " and ".join(f"{name!r} of rank {rank}" for name, rank in zip(names, ranks))
    return Error(
        f"the model declares no rank for {', '.join(map(repr, names))}, and none that was tried "
        f"suits it; give the shapes in input_shapes. With {tried}, {error}"
    )
