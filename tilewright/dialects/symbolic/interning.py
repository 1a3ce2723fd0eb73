"""Keeps one object for each value, so that comparing and hashing go by identity and cost little."""

import os
import threading
from collections.abc import Hashable
from typing import Any, TypeVar
from weakref import WeakValueDictionary

_T = TypeVar("_T")

_objects = WeakValueDictionary[Hashable, Any]()
# Two threads must not each enter an object for one value.
_entering = threading.RLock()
os.register_at_fork(
    before=_entering.acquire, after_in_parent=_entering.release, after_in_child=_entering.release
)

find = _objects.get
"""The object for a key, or None."""


def enter(key: Hashable, new: _T) -> _T:
    """The object for a key, which is `new` unless another thread came first."""
    with _entering:
        return _objects.setdefault(key, new)
