"""Shortens the import of xDSL and the compiler, which is a third of a small model's compile.

They define some 300 dataclasses. Python 3.11 and 3.12 compile each method of each one from text,
although most are never called. Here a method is compiled when it is first used. That takes two
private functions of `dataclasses`, which is safe since those versions no longer change. Later
versions of Python compile all of a class's methods at once, and are left alone.
"""

import dataclasses
import gc
import sys
from collections.abc import Callable, Generator
from contextlib import contextmanager
from functools import partial
from typing import Any

_PACKAGES = ("xdsl", "tilewright")
_ORIGINALS: dict[str, Any] = {
    name: getattr(dataclasses, name)
    for name in ("_create_fn", "_process_class")
    if sys.version_info < (3, 13)
}


class _DeferredMethod:
    """Stands in a class until it is first looked up, and then puts the real method in its place."""

    def __init__(self, name: str, make: Callable[[], Any]) -> None:
        self.__name__, self._make, self._made = name, make, None

    def _method(self) -> Any:
        self._made = self._made or self._make()
        return self._made

    def __get__(self, instance: object, owner: type) -> Any:
        method = self._method()
        for holder in owner.__mro__:
            if vars(holder).get(self.__name__) is self:
                method.__qualname__ = f"{holder.__qualname__}.{self.__name__}"
                setattr(holder, self.__name__, method)
        return method.__get__(instance, owner)

    def __call__(self, *args: object) -> Any:
        """`dataclasses` does not put `__repr__` in the class, but calls it from a wrapper."""
        return self._method()(*args)


def _deferred(name: str, *args: Any, **options: Any) -> Any:
    make = partial(_ORIGINALS["_create_fn"], name, *args, **options)
    module: str = options["globals"].get("__name__", "") if options.get("globals") else ""
    return _DeferredMethod(name, make) if module.partition(".")[0] in _PACKAGES else make()


def _with_docstring(cls: type, *args: Any) -> Any:
    """For a class with no docstring, `dataclasses` would compile `__init__` to make one up."""
    if not cls.__doc__ and cls.__module__.partition(".")[0] in _PACKAGES:
        cls.__doc__ = cls.__name__
    return _ORIGINALS["_process_class"](cls, *args)


@contextmanager
def quick_imports() -> Generator[None]:
    """For the block that imports the compiler. Other packages' classes are made as always."""
    known = len(sys.modules)
    try:
        if _ORIGINALS:
            dataclasses.__dict__.update(_create_fn=_deferred, _process_class=_with_docstring)
        yield
    finally:
        dataclasses.__dict__.update(_ORIGINALS)
    if len(sys.modules) > known and not gc.get_freeze_count():
        # This moves all objects to the oldest generation, so the compile's collection skips them.
        gc.freeze()
        gc.unfreeze()
