"""The process's table of named functions, for callers that know a function only by a string."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from tilewright.errors import Error
from tilewright.runtime.arguments import flag, text

F = TypeVar("F", bound=Callable[..., Any])

_functions: dict[str, Callable[..., Any]] = {}


@overload
def register_func(name: F, /) -> F: ...
@overload
def register_func(name: str, f: F, override: bool = False) -> F: ...
@overload
def register_func(name: str, f: None = None, override: bool = False) -> Callable[[F], F]: ...
def register_func(
    name: str | Callable[..., Any], f: Callable[..., Any] | None = None, override: bool = False
) -> Callable[..., Any]:
    """Put `f` in the table. Without `f` this is a decorator, with or without a name."""
    if not isinstance(name, str):
        own = text(getattr(name, "__name__", name), "a function's name")
        return register_func(own, name, override)
    override = flag(override, "override")

    def register(function: F) -> F:
        if not callable(function):
            raise Error(f"cannot register {name!r}: pass a function, not {type(function).__name__}")
        if name in _functions and not override:
            raise Error(f"{name!r} is already registered; pass override=True to replace it")
        _functions[name] = function
        return function

    return register if f is None else register(f)


@overload
def get_global_func(name: str, allow_missing: Literal[False] = False) -> Callable[..., Any]: ...
@overload
def get_global_func(name: str, allow_missing: bool) -> Callable[..., Any] | None: ...
def get_global_func(name: str, allow_missing: bool = False) -> Callable[..., Any] | None:
    if text(name, "a function's name") in _functions or flag(allow_missing, "allow_missing"):
        return _functions.get(name)
    raise Error(
        f"no global function is named {name!r}; add it with register_func, or use one of "
        f"{', '.join(sorted(_functions))}"
    )
