"""A program's weights, as the table of addresses that a context points to."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.memory import address, aligned_copy
from tilewright.runtime.program import CODE_MARK, WeightInfo
from tilewright.runtime.tensor import host_array

_SHOWN = 8
_STORED = weakref.WeakValueDictionary[int, Array]()
"""The arrays of all tables, by address."""


def weight_keys(infos: Iterable[WeightInfo]) -> list[str]:
    """What users call each weight.

    The fingerprint of its code is part of the name, so it survives any file or
    dictionary that the weight passes through.
    """
    keys: dict[str, None] = {}
    for index, info in enumerate(infos):
        key = f"{info.name}@{info.layout}" if info.layout else info.name
        keys[f"{key}#{index}" if key in keys else key] = None
    return list(keys)


def some_of(names: Sequence[str]) -> str:
    """A list for a message, cut short if it is long."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (", ".join(f"'{name}'" for name in names[:_SHOWN]) or "none") + more


def _source(key: str) -> str:
    """The model's name for a weight. The compiler makes `SOURCE.DIGEST@FINGERPRINT` of it."""
    return re.sub(r"(\.[0-9a-f]{12})?(@[0-9a-f]+)?$", "", key)


def _private(array: Array) -> Array:
    """A copy, unless it is a table's already. Any other read-only array may change all the same."""
    stored = _STORED.get(address(array))
    if stored is not None and stored.__array_interface__ == array.__array_interface__:
        return stored
    return aligned_copy(array)


class Weights:
    """Any of them may be missing. Arrays are replaced and never written, so tables share them."""

    def __init__(self, infos: Sequence[WeightInfo], arrays: Sequence[Array] = ()) -> None:
        self._infos = infos
        self._indices = {key: index for index, key in enumerate(weight_keys(infos))}
        self._arrays: dict[int, Array] = {}
        self._needed = sum(info.name != CODE_MARK for info in infos)
        self.version = 0
        """It grows whenever a weight is set."""
        self.table = (ctypes.c_void_p * len(infos))()
        for index, array in enumerate(arrays):
            self._store(index, array)

    def __contains__(self, key: object) -> bool:
        return key in self._indices

    def arrays(self) -> dict[str, Array]:
        """Read-only views of those that are present."""
        return {
            key: self._arrays[index].view()
            for key, index in self._indices.items()
            if index in self._arrays
        }

    def by_index(self) -> dict[int, Array]:
        """Each is the same object until that weight is set again."""
        return dict(self._arrays)

    def require_all(self) -> None:
        if len(self._arrays) == len(self._infos):
            return
        absent = ((key, n) for key, n in self._indices.items() if n not in self._arrays)
        if missing := [key for key, index in absent if index < self._needed]:
            raise Error(
                f"these weights are missing: {some_of(missing)}; make a tw.GraphModule and give "
                "its load_params what get_params returned before the weights were removed"
            )

    def checked(self, key: str, value: object) -> Array:
        """The value as an array, if it can be the weight `key`."""
        info = self._infos[self._indices[key]]
        array = host_array(value, f"weight '{key}'", dtypes.to_numpy(info.dtype))
        if (array.dtype.name, array.shape) != (info.dtype, info.shape):
            raise Error(
                f"weight '{key}' must be {info.dtype}{list(info.shape)}, but is "
                f"{array.dtype.name}{list(array.shape)}; pass it as get_params returned it"
            )
        return array

    def replace(self, key: str, checked: Array) -> None:
        self._store(self._indices[key], _private(checked))

    def refuse_other_layout(self, key: str) -> None:
        """Raise if `key` is another build's, or the model's name for a weight of this one."""
        source = _source(key)
        own = [x for x, info in zip(self._indices, self._infos) if _source(info.name) == source]
        if own or re.search("@[0-9a-f]{12}$", key):
            needs = f", which needs {some_of(own)}" if own else ""
            raise Error(
                f"weight '{key}' is not laid out for this code{needs}; use get_params of the same "
                "build, or compile with keep_params_as_input=True to pass the model's own weights"
            )

    def _store(self, index: int, array: Array) -> None:
        view = array.view()
        view.flags.writeable = False
        self._arrays[index] = view
        self.table[index] = address(view)
        _STORED.setdefault(address(view), view)
        self.version += 1
