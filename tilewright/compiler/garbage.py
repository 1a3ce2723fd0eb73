"""The garbage that a compile leaves. The collector is paused meanwhile, so it has all piled up.

A collection scans every object that the compile made, which takes a twentieth of its time. It
frees only a megabyte or two, unless some cycle of references holds a weight.
"""

import gc
from itertools import count
from weakref import WeakValueDictionary

from tilewright.backends.program import Lowered
from tilewright.dialects.relax.constants import living_weights

_COMPILES = count()
_WATCHED = WeakValueDictionary[int, object]()


def watch(holder: object) -> None:
    """Asks for a collection if this holder of weights is still there at the end of the compile."""
    _WATCHED[id(holder)] = holder


def settle_garbage(lowered: Lowered) -> None:
    """Collects, except that a process's first compile may leave that to the next full collection.

    Later compiles do not, so that garbage cannot add up. Only the compiling thread may call this,
    since the finalizers of other garbage may need its CUDA context.
    """
    strays = set(map(id, living_weights())) - set(map(id, lowered.handles))
    if next(_COMPILES) or strays or _WATCHED or gc.get_freeze_count():
        gc.collect(1)
    else:
        gc.freeze()  # Together these move all objects to the oldest generation.
        gc.unfreeze()
