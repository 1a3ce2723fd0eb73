"""How many rows to expect of a product, when choosing between 16-bit and float32 weights.

A few rows wait for their weights, and gain from 16 bits. Many rows lose nothing by them on Zen. On
Ice Lake they take a quarter longer, since widening uses the same units as the multiply-adds. So
there, a sequence of open length is expected to be long, unless it comes a token at a time.
"""

from collections.abc import Sequence

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim

# More inputs than this with three or more axes of floats are taken for a cache of keys and values.
_MOST_PLAIN_INPUTS = 2


def takes_whole_sequences(function: relax.FuncOp) -> bool:
    """Whether a function keeps nothing between calls, either as a state or through its inputs."""
    inputs = map(relax.tensor_of, function.body.block.args)
    caches = sum(x.dtype in dtypes.FLOATS and len(x.shape) > 2 for x in inputs)
    return not function.states.data and caches <= _MOST_PLAIN_INPUTS


def fewest_rows(extents: Sequence[Dim], is_long: bool) -> int:
    """An open extent counts as 1. With `is_long` only the first does, which is the batch."""
    batch, others = sym.product(extents[:1]), sym.product(extents[1:])
    return sym.smallest(batch) * (max(sym.estimate(others), 1) if is_long else sym.smallest(others))
