"""The weights of a library for several CPU levels. native/levels.c does the same in C."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping, Sequence
from typing import cast

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cpu.context import CpuContext
from tilewright.runtime.cpu.entry import new_entry
from tilewright.runtime.host.memory import address
from tilewright.runtime.host.weight_blocks import empty_weights
from tilewright.runtime.program.artifact import Level
from tilewright.runtime.program.program import WeightInfo
from tilewright.runtime.tensors.signature import Signature
from tilewright.runtime.tensors.weights import Weights


class Packer:
    """Makes the weights that a level's code reads from those that the library stores."""

    def __init__(self, level: Level, code: Code) -> None:
        self.level = level
        self._code = level.packing and Code(level.packing.artifact, code.library)

    def __call__(self, stored: Sequence[Array]) -> tuple[Array, ...]:
        level = self.level
        try:
            _, packed = empty_weights(level.artifact.program.weights)
        except (MemoryError, OSError):
            raise Error(
                "there is no memory to pack the weights; free some, and try again"
            ) from None
        outputs: dict[int, Array] = {}
        for source, array in zip(level.sources, packed, strict=True):
            if source < 0:
                outputs[~source] = array
            else:  # A copy, or it would keep the whole block of stored weights in memory.
                array[...] = stored[source]
        if level.packing and (code := self._code):
            weights = Weights(code.program.weights, [stored[n] for n in level.packing.sources])
            entry = new_entry(Signature(code.program.functions[0]), CpuContext(code, weights))
            for index, array in outputs.items():
                entry.bind_output(index, array)
            entry.invoke()
        return packed


class PackedWeights(Weights):
    """Callers get and replace the stored weights, while `table` points to the packed ones.

    The stored weights may still be in their file. They stay in memory only once one is replaced.
    """

    def __init__(
        self,
        infos: Sequence[WeightInfo],
        arrays: Sequence[Array],
        packer: Packer,
        original: PackedWeights | None = None,
    ) -> None:
        super().__init__(infos, (), original)
        self.table = (ctypes.c_void_p * len(packer.level.sources))()
        self._packer, self._unchanged = packer, arrays
        self._packed: list[tuple[Array, ...]] = []
        self._is_ready = False
        """Whether `table` points to the first of `_packed`."""

    def for_executor(self) -> PackedWeights:
        return PackedWeights(self._infos, self._unchanged, self._packer, self)

    def arrays(self) -> dict[str, Array]:
        return Weights(self._infos, self._unchanged).arrays() or super().arrays()

    def replace(self, checked: Mapping[str, Array]) -> None:
        if checked:
            for index, array in enumerate(self._unchanged):
                self._store(index, array)
            self._unchanged, self._packed, self._is_ready = (), [], False
            super().replace(checked)

    def require_all(self) -> None:
        """Also packs the weights, if they have changed."""
        if self._is_ready:
            return
        if self._unchanged and self.original:
            (module := cast(PackedWeights, self.original)).require_all()
            self._packed.append(module._packed[0])
        elif self._unchanged:
            self._packed.append(self._packer(tuple(self._unchanged)))
        else:
            super().require_all()
            self._packed.append(self._packer([x for _, x in sorted(self._arrays.items())]))
        # Threads that start at once may each pack. All then use the first result, with no lock.
        del self._packed[1:]
        self.table[:] = [*map(address, self._packed[0])]
        self._is_ready = True

    def _point(self, index: int, array: Array) -> None:
        """The table waits for `require_all`."""
