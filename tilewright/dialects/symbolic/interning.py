"""Keeps one object for each value, so that comparing and hashing go by identity and cost little.

This is a `WeakValueDictionary` that drops dead entries in batches, which takes a third of the time.
"""

import os
import threading
from collections.abc import Hashable
from typing import Any, TypeVar
from weakref import ref

_T = TypeVar("_T")
_FEWEST_SWEPT = 1 << 14

_objects: dict[Hashable, ref[Any]] = {}
_sweep_at = _FEWEST_SWEPT
# Two threads must not each enter an object for one value.
_changing = threading.RLock()
os.register_at_fork(
    before=_changing.acquire, after_in_parent=_changing.release, after_in_child=_changing.release
)


def find(key: Hashable) -> Any:
    """The object for a key, or None."""
    entry = _objects.get(key)
    return entry and entry()


def enter(key: Hashable, new: _T) -> _T:
    """The object for a key, which is `new` unless another thread came first."""
    with _changing:
        if (known := _objects.setdefault(key, ref(new))()) is None:
            _objects[key] = ref(known := new)
        if len(_objects) > _sweep_at:
            _sweep()
    return known


def _sweep() -> None:
    """Drops the entries of dead objects.

    The key of `a + b` keeps `a` and `b` alive. They were entered before it, so starting from the
    newest entry frees them in the same sweep.
    """
    global _sweep_at
    keys = list(_objects)
    while keys:
        if _objects[key := keys.pop()]() is None:
            del _objects[key]
    _sweep_at = max(2 * len(_objects), _FEWEST_SWEPT)
