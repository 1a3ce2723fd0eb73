"""A program's weights, as the table of addresses that a context points to."""

from __future__ import annotations

import ctypes
import re
import weakref
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.host.memory import address, aligned_copy
from tilewright.runtime.program.program import CODE_MARK, WeightInfo
from tilewright.runtime.program.ties import Tie, find_ties, source_of, weight_keys
from tilewright.runtime.tensors.tensor import host_array

_SHOWN = 8
_STORED = weakref.WeakValueDictionary[int, Array]()
"""The arrays of all tables, by address."""


def some_of(names: Sequence[str]) -> str:
    """A list for a message, cut short if it is long."""
    more = f" and {len(names) - _SHOWN} more" if len(names) > _SHOWN else ""
    return (", ".join(f"'{name}'" for name in names[:_SHOWN]) or "none") + more


def _private(array: Array) -> Array:
    """A copy, unless a table already holds the array. Others may change even if read-only."""
    stored = _STORED.get(address(array))
    if stored is not None and stored.__array_interface__ == array.__array_interface__:
        return stored
    return aligned_copy(array)


def _same_bits(a: Array, b: Array) -> bool:
    return a is b or np.array_equal(a.reshape(-1).view(np.uint8), b.reshape(-1).view(np.uint8))


class Weights:
    """A table in which weights may be missing. Its arrays never change, so tables share them."""

    def __init__(
        self,
        infos: Sequence[WeightInfo],
        arrays: Sequence[Array] = (),
        original: Weights | None = None,
    ) -> None:
        self._infos = infos
        self._indices = {key: index for index, key in enumerate(weight_keys(infos))}
        self._arrays: dict[int, Array] = {}
        self._needed = sum(info.name != CODE_MARK for info in infos)
        self._unsettled: list[Tie] = []
        self.original = original
        """For an executor's table, the table of its module."""
        self.version = 0
        """A counter that grows whenever a weight is set."""
        self.table = (ctypes.c_void_p * len(infos))()
        for index, array in enumerate(arrays):
            self._store(index, array)

    def __contains__(self, key: object) -> bool:
        return key in self._indices

    def for_executor(self) -> Weights:
        """A table of its own, so that its `load_params` changes no other."""
        return Weights(self._infos, [*self._arrays.values()], self)

    def arrays(self) -> dict[str, Array]:
        """Read-only views of those that are present."""
        return {
            key: self._arrays[index].view()
            for key, index in self._indices.items()
            if index in self._arrays
        }

    def by_index(self) -> dict[int, Array]:
        """The arrays that are present. Each stays the same object until its weight is set again."""
        return dict(self._arrays)

    def require_all(self) -> None:
        """Raise if a weight is missing, or if only some of a set of tied weights were replaced."""
        for tie in self._unsettled:
            if tie.changed:
                raise self._left_behind(tie.changed, tie.members - tie.given)
            tie.reset()
        self._unsettled = []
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

    def replace(self, checked: Mapping[str, Array]) -> None:
        """Replace all, or on an error none. Tied weights may come in several calls before a run."""
        if not checked:
            return
        new, old = {self._indices[key]: x for key, x in checked.items()}, self._arrays
        ties = [tie for tie in self._ties if not tie.members.isdisjoint(new)]
        tied = {n for tie in ties for n in tie.members if n in new and n in old}
        new |= {n: _private(new[n]) for n in tied}
        changed = {n for n in tied if not _same_bits(new[n], old[n])}
        for tie in ties:
            # If the model's own weight changes, all that were made from it must change now.
            own = {n for n in tie.members & changed if not self._infos[n].layout}
            if own and (stale := (tie.members & old.keys()) - changed):
                raise self._left_behind(own, stale)
        for index, array in new.items():
            self._store(index, array if index in tied else _private(array))
        for tie in ties:
            tie.record(new.keys(), changed)
        self._unsettled = [tie for tie in self._ties if tie.given]

    def refuse_other_layout(self, key: str) -> None:
        """Raise if `key` is another build's, or the model's name for a weight of this one."""
        source = source_of(key)
        own = [x for x, info in zip(self._indices, self._infos) if source_of(info.name) == source]
        if own or re.search("@[0-9a-f]{12}$", key):
            needs = f", which needs {some_of(own)}" if own else ""
            raise Error(
                f"weight '{key}' is not laid out for this code{needs}; use get_params of the same "
                "build, or compile with keep_params_as_input=True to pass the model's own weights"
            )

    @cached_property
    def _ties(self) -> list[Tie]:
        return find_ties(self._infos)

    def _left_behind(self, changed: Iterable[int], stale: Iterable[int]) -> Error:
        keys = list(self._indices)
        new, old = (some_of([keys[n] for n in sorted(x)]) for x in (changed, stale))
        return Error(
            f"weight {new} cannot change without {old}, which the compiler made from the same "
            "weight; load all that get_params gives for the new model, or compile with "
            "keep_params_as_input=True to pass the model's own weights"
        )

    def _store(self, index: int, array: Array) -> None:
        view = array.view()
        view.flags.writeable = False
        self._arrays[index] = view
        self._point(index, view)
        _STORED.setdefault(address(view), view)
        self.version += 1

    def _point(self, index: int, array: Array) -> None:
        self.table[index] = address(array)
