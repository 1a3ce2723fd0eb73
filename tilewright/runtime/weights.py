"""A program's weights, as the table of addresses that a context points to."""

from __future__ import annotations

import ctypes
import re
from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.memory import address, aligned_copy, as_aligned
from tilewright.runtime.program import WeightInfo
from tilewright.runtime.tensor import host_array

_SHOWN = 8


def weight_keys(infos: Iterable[WeightInfo]) -> list[str]:
    """What users call each weight.

    The fingerprint of a compiled layout is part of the name, so it survives any file or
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


class Weights:
    """Any of them may be missing. Arrays are replaced and never written, so tables share them."""

    def __init__(self, infos: Sequence[WeightInfo], arrays: Sequence[Array] = ()) -> None:
        self._infos = infos
        self._indices = {key: index for index, key in enumerate(weight_keys(infos))}
        self._arrays: dict[int, Array] = {}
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
        if len(self._arrays) < len(self._infos):
            missing = [key for key, index in self._indices.items() if index not in self._arrays]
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
        # A read-only array is most likely another table's, and a copy would double the memory.
        private = aligned_copy(checked) if checked.flags.writeable else as_aligned(checked)
        self._store(self._indices[key], private)

    def refuse_other_layout(self, key: str) -> None:
        """Raise if `key` names one of these weights, but as the model or another build has it."""
        source = _source(key)
        for own, info in zip(self._indices, self._infos):
            if _source(info.name) == source:
                raise Error(
                    f"weight '{key}' is not laid out for this code, which needs '{own}'; use "
                    "get_params of the same build, or compile with keep_params_as_input=True to "
                    "pass the model's own weights"
                )

    def _store(self, index: int, array: Array) -> None:
        view = array.view()
        view.flags.writeable = False
        self._arrays[index] = view
        self.table[index] = address(view)
        self.version += 1
