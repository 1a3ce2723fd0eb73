"""Keeps a forked child from inheriting for ever a setting that was changed for a moment."""

import os
from collections.abc import Callable, Generator
from contextlib import contextmanager

_PENDING: dict[object, Callable[[], object]] = {}


@contextmanager
def undoing(undo: Callable[[], object]) -> Generator[None]:
    """Calls `undo` when the block ends, and in a child that any thread forks before that."""
    _PENDING[key := object()] = undo
    try:
        yield
    finally:
        undo()
        _PENDING.pop(key, None)


def _undo_all() -> None:
    while _PENDING:
        _PENDING.popitem()[1]()


os.register_at_fork(after_in_child=_undo_all)
