"""Numbers for cost models to use in place of sizes that are known only at run time.

They decide how fast the code is, and never what it computes.
"""

from tilewright.dialects.symbolic.polynomial import Dim, constant_term, variables
from tilewright.dialects.symbolic.ranges import substitute

OPEN_SIZE = 256
"""The one guess at an open dimension. It is a common size for an image's side and for a text."""


def _with_open_sizes(e: Dim, size: int) -> int:
    return constant_term(substitute(e, dict.fromkeys(variables(e), size)))


def estimate(e: Dim) -> int:
    """The value of a size if each open dimension is `OPEN_SIZE`."""
    return e if isinstance(e, int) else _with_open_sizes(e, OPEN_SIZE)


def smallest(e: Dim) -> int:
    """The value of a size if each open dimension is 1, for a choice that must pay even then."""
    return e if isinstance(e, int) else _with_open_sizes(e, 1)
