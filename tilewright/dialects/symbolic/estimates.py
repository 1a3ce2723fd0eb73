"""Numbers for cost models to use in place of sizes that are known only at run time.

They decide how fast the code is, and never what it computes.
"""

from collections.abc import Generator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import MappingProxyType

from tilewright.dialects.symbolic.polynomial import Dim, constant_term, variables
from tilewright.dialects.symbolic.ranges import substitute

OPEN_SIZE = 256
"""The guess at an open dimension. It is a common size for an image's side and for a text."""
_SAMPLES = 16_000
"""A second of sound, whose frames are hundreds of samples apart."""

_ASSUMED: ContextVar[Mapping[str, int]] = ContextVar("assumed", default=MappingProxyType({}))


@contextmanager
def assuming(sizes: Mapping[str, int]) -> Generator[None]:
    """Have every estimate take some dimensions to have these sizes."""
    token = _ASSUMED.set(sizes)
    try:
        yield
    finally:
        _ASSUMED.reset(token)


def _with_open_sizes(e: Dim, size: int) -> int:
    return constant_term(substitute(e, {**dict.fromkeys(variables(e), size), **_ASSUMED.get()}))


def estimate(e: Dim, fewest: int = 1) -> int:
    """The value of a size if each open dimension is `OPEN_SIZE`.

    If strides leave less than `fewest` of that, the dimensions are taken for a sound's samples.
    """
    if isinstance(e, int):
        return e
    size = _with_open_sizes(e, OPEN_SIZE)
    return size if size >= fewest else _with_open_sizes(e, _SAMPLES)


def smallest(e: Dim) -> int:
    """The value of a size if each open dimension is 1, for a choice that must pay even then."""
    return e if isinstance(e, int) else _with_open_sizes(e, 1)
