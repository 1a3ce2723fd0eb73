"""The process's store of named weights, with TVM's functions for turning it into arguments."""

import itertools
import os
import threading
from collections.abc import Iterable
from typing import Any, cast

from tilewright.errors import Error
from tilewright.runtime.arguments import flag, text, whole
from tilewright.runtime.files.checkpoint import read_checkpoint
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.registry import register_func
from tilewright.runtime.tensors.device import CPU, DLPACK_TYPES, Device, usable
from tilewright.runtime.tensors.tensor import Tensor, tensor
from tilewright.runtime.tensors.weights import some_of

__all__ = [
    "clear",
    "get",
    "load",
    "param_array_from_cache",
    "param_array_from_cache_by_name",
    "param_array_from_cache_by_name_unpacked",
    "remove",
    "update",
]

_tensors: dict[str, Tensor] = {}
_lock = threading.Lock()


def load(
    path: str | os.PathLike[str], device: Device | str | int = CPU, device_id: int = 0
) -> None:
    """Add a folder's tensors, replacing those of the same names: all of them, or on error none.

    The tensors are read into memory, so the files may be changed or removed afterwards.
    The device may be given as DLPack's two numbers, as TVM's callers do.
    """
    if isinstance(device, int):
        kinds = {number: kind for kind, number in DLPACK_TYPES.items()}
        device = Device(kinds.get(device, f"type {device}"), device_id)
    device = usable(device)
    loaded = {
        name: Tensor(array) if device == CPU and array.flags.aligned else tensor(array, device)
        for name, array in read_checkpoint(as_path(path))
    }
    with _lock:
        _tensors.update(loaded)


def get(name: str) -> Tensor | None:
    """The stored tensor itself, or None."""
    return _tensors.get(text(name, "a cached tensor's name"))


def update(name: object, value: object, override: bool = False) -> None:
    """Store a copy, since the caller's memory may be only borrowed."""
    name, override = text(name, "a cached tensor's name"), flag(override, "override")
    copy = tensor(value, value.device if isinstance(value, Tensor) else CPU)
    with _lock:
        if name in _tensors and not override:
            raise Error(f"the tensor cache already has '{name}'; pass override=True to replace it")
        _tensors[name] = copy


def remove(name: str) -> None:
    """Forget a tensor, if there is one. Whoever already has it may go on using it."""
    with _lock:
        _tensors.pop(text(name, "a cached tensor's name"), None)


def clear() -> None:
    with _lock:
        _tensors.clear()


def param_array_from_cache(prefix: str, num_params: int = -1) -> list[Tensor]:
    """`PREFIX_0`, `PREFIX_1` and so on: `num_params` of them, or for -1 as many as there are."""
    if whole(num_params, "num_params") < -1:
        raise Error(f"num_params is {num_params}; pass a count, or -1 for all")
    names = (f"{prefix}_{index}" for index in itertools.count())
    if num_params == -1:
        return param_array_from_cache_by_name(itertools.takewhile(_tensors.__contains__, names))
    return param_array_from_cache_by_name(itertools.islice(names, num_params))


def param_array_from_cache_by_name(names: Iterable[object]) -> list[Tensor]:
    if isinstance(names, str):
        raise Error(f"expected a list of names, not the string {names!r}; pass [{names!r}]")
    if not isinstance(cast(object, names), Iterable):
        raise Error(f"expected a list of names, not a {type(names).__name__}")
    return _find("item", names)


def param_array_from_cache_by_name_unpacked(*names: object) -> list[Tensor]:
    """Takes each name as an argument, for callers that cannot pass a list."""
    return _find("argument", names)


def _find(role: str, given: Iterable[Any]) -> list[Tensor]:
    for position, name in enumerate(names := list(given)):
        if not isinstance(name, str):
            raise Error(
                f"{role} {position} has the type {type(name).__name__}; pass each tensor's name "
                "as a string"
            )
    with _lock:
        if missing := [name for name in names if name not in _tensors]:
            raise Error(f"the tensor cache lacks {some_of(missing)}; add them with load or update")
        return [_tensors[name] for name in names]


for _function in (load, get, update, remove, clear):
    register_func(f"vm.builtin.tensor_cache.{_function.__name__}", _function)
    register_func(f"vm.builtin.ndarray_cache.{_function.__name__}", _function)
for _function in (
    param_array_from_cache,
    param_array_from_cache_by_name,
    param_array_from_cache_by_name_unpacked,
):
    register_func(f"vm.builtin.{_function.__name__}", _function)
