"""A record of how constant folding made each weight, so that generated code can do it again."""

from __future__ import annotations

from collections.abc import Generator, Iterable
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilewright.dialects import relax, tir
from tilewright.dialects.relax.constants import Weight
from tilewright.dialects.tir.evaluate import evaluate
from tilewright.dtypes import Array
from tilewright.runtime.host.memory import aligned_empty

_RECORDING: ContextVar[Folds | None] = ContextVar("folds", default=None)


class Constant(NamedTuple):
    """A weight without its values. Equal ones have equal values, since names say how they arose."""

    weight: Weight
    tensor: relax.Tensor


@dataclass(frozen=True)
class Fold:
    kernel: tir.Kernel
    inputs: tuple[Constant, ...]
    outputs: tuple[Constant, ...]


class Folds:
    """It keeps the values of only those constants that no recorded fold made."""

    def __init__(self) -> None:
        self.maker: dict[Constant, Fold] = {}
        self._given: dict[Constant, Array] = {}

    @contextmanager
    def recording(self) -> Generator[None]:
        token = _RECORDING.set(self)
        try:
            yield
        finally:
            _RECORDING.reset(token)

    def constant(self, weight: Weight, array: Array) -> Constant:
        constant = _described(weight, array)
        if constant not in self.maker:
            self._given.setdefault(constant, array)
        return constant

    def add(self, fold: Fold) -> None:
        """A constant that is small enough to spell out is not worth a kernel."""
        for output in fold.outputs:
            if output.weight.literal is None and output not in self._given:
                self.maker.setdefault(output, fold)

    def array(self, constant: Constant) -> Array:
        if constant in self._given:
            return self._given[constant]
        fold = self.maker[constant]
        arrays = evaluate(fold.kernel, [*map(self.array, fold.inputs)], aligned_empty)
        return arrays[fold.outputs.index(constant)]


def _described(weight: Weight, array: Array) -> Constant:
    return Constant(replace(weight, array=None), relax.Tensor(array.shape, array.dtype.name))


def record_fold(
    kernel: tir.Kernel,
    inputs: Iterable[tuple[Weight, Array]],
    outputs: Iterable[tuple[Weight, Array]],
) -> None:
    if (folds := _RECORDING.get()) and not kernel.symbols:
        sources = tuple(folds.constant(*pair) for pair in inputs)
        folds.add(Fold(kernel, sources, tuple(_described(*pair) for pair in outputs)))
