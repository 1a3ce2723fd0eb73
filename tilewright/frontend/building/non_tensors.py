"""ONNX values that relax has no type for. They exist only while a model is imported."""

from typing import NoReturn

from tilewright.dialects.relax import tensor_of
from tilewright.frontend.building.node import Value


class NotATensorError(Exception):
    """An operator that works on tensors was given something else, which the message describes."""


class NonTensor(Value):
    """A value such as a sequence. An operator that expects a tensor fails on reading its type."""

    what: str

    def __init__(self) -> None:
        pass

    def __repr__(self) -> str:
        return self.what

    @property
    def type(self) -> NoReturn:
        raise NotATensorError(self.what)

    @property
    def owner(self) -> NoReturn:
        raise NotATensorError(self.what)


class Absent(NonTensor):
    """An empty optional. One that has an element is represented by that element."""

    what = "an empty optional"


def describe(x: Value) -> str:
    return x.what if isinstance(x, NonTensor) else f"<{tensor_of(x)}>"
