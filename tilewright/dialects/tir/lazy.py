"""Attributes of immutable objects that are computed when they are first read."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

_T = TypeVar("_T")


class lazy(Generic[_T]):
    """As `functools.cached_property`, whose lock in Python 3.11 a forked child may find held."""

    def __init__(self, compute: Callable[[Any], _T]) -> None:
        self._compute, self._name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, owner: object, _: object = None) -> _T:
        if owner is None:
            return self  # pyright: ignore[reportReturnType]
        value = owner.__dict__[self._name] = self._compute(owner)
        return value
