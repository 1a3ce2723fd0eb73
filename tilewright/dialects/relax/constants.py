"""Constants. The IR holds a handle to each, and spells out only the small ones."""

from __future__ import annotations

from abc import ABC
from collections.abc import Generator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self, cast
from weakref import WeakValueDictionary

import numpy as np
from xdsl.ir import Operation, SSAValue
from xdsl.irdl import irdl_attr_definition, irdl_op_definition, prop_def, result_def, traits_def
from xdsl.printer import Printer
from xdsl.traits import Pure

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import Plain, PlainOp, number_text, parse_number
from tilewright.dialects.relax.tensor import Tensor, TensorType, require, tensor_of, type_of
from tilewright.dialects.tir import expr
from tilewright.dtypes import Array
from tilewright.errors import Error

if TYPE_CHECKING:
    from xdsl.parser import AttrParser

LITERAL_LIMIT = 16
"""Constants with more elements than this are printed by name alone."""

_READ = ContextVar[set[str] | None]("read", default=None)


@contextmanager
def recording_reads() -> Generator[set[str]]:
    """Collects the names of the constants whose values are looked at."""
    names: set[str] = set()
    token = _READ.set(names)
    try:
        yield names
    finally:
        _READ.reset(token)


@dataclass(frozen=True, eq=False)
class Weight:
    """A constant's array. If IR text gave only its name, `attach_weights` supplies the array."""

    name: str
    array: Array | None = None
    literal: tuple[int | float, ...] | None = None
    """The elements, or a single value for all of them."""
    derivation: str = ""
    """For a weight that the compiler computed, a digest of how."""
    sources: frozenset[str] = frozenset()
    """For a weight that the compiler computed, the names of the model's weights behind it."""

    def __post_init__(self) -> None:
        if self.array is not None and self.literal is None:
            _LIVING[id(self)] = self

    @property
    def origins(self) -> frozenset[str]:
        """The names of the model's weights that this one is, or was computed from."""
        return self.sources if self.derivation else frozenset([self.name])

    @property
    def key(self) -> tuple[str, str]:
        return self.name, "" if self.literal is None else repr(self.literal)

    def move_to(self, copy: Array) -> None:
        """Hold an equal array instead, so that the old one is freed whoever has this handle."""
        object.__setattr__(self, "array", copy)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Weight) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)


_LIVING = WeakValueDictionary[int, Weight]()


def living_weights() -> list[Weight]:
    """Every handle in the process that holds an array too large to be a literal."""
    return [weight for entry in _LIVING.valuerefs() if (weight := entry()) is not None]


@irdl_attr_definition
class WeightAttr(Plain[Weight]):
    """`"name"`, `[1.0, 2.0]`, or both."""

    name = "relax.weight"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Weight:
        name = sym.parse_optional_text(parser)
        square = parser.Delimiter.SQUARE
        numbers = parser.parse_optional_comma_separated_list(square, lambda: parse_number(parser))
        if name is None and numbers is None:
            parser.raise_error("expected a weight's name or its elements")
        return Weight(name or "", literal=None if numbers is None else tuple(numbers))

    def print_bare(self, printer: Printer) -> None:
        name, literal = self.data.name, self.data.literal
        if name:
            printer.print_string(sym.quoted(name))
        if literal is not None:
            printer.print_string(f"{' ' if name else ''}[{', '.join(map(number_text, literal))}]")


class Constant(PlainOp, ABC):
    value = prop_def(WeightAttr)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    @classmethod
    def of(
        cls,
        array: Array,
        name: str = "",
        derivation: str = "",
        sources: frozenset[str] = frozenset(),
    ) -> Self:
        """A large array needs a name that is unique in its module."""
        literal, dtype = None, dtypes.from_numpy(array.dtype)
        if array.size <= LITERAL_LIMIT:
            numbers = array.astype(np.float64) if dtype in dtypes.FLOATS else array
            literal = tuple(numbers.reshape(-1).tolist())
        assert name or literal is not None
        kind = type_of(Tensor(array.shape, dtype))
        return cls.make(
            result_types=[kind], value=Weight(name, array, literal, derivation, sources)
        )

    @property
    def array(self) -> Array | None:
        weight = self.value.data
        if (read := _READ.get()) is not None:
            read.add(weight.name)
        if weight.array is not None or weight.literal is None:
            return weight.array
        shape, dtype = cast(tuple[tuple[int, ...], str], tensor_of(self.result))
        elements = np.array(weight.literal, dtypes.to_numpy(dtype))
        return (
            np.broadcast_to(elements[0], shape) if elements.size == 1 else elements.reshape(shape)
        )

    def verify_(self) -> None:
        tensor, literal = tensor_of(self.result), self.value.data.literal
        require(not sym.variables(*tensor.shape), "a constant's shape must be static")
        require(
            literal is None or len(literal) in (1, tensor.size), f"expected {tensor.size} elements"
        )
        if literal and tensor.dtype not in dtypes.FLOATS:
            exact = all(
                isinstance(x, int) and expr.const(x, tensor.dtype).value == x for x in literal
            )
            require(exact, f"the elements do not fit {tensor.dtype}")


@irdl_op_definition
class ConstantOp(Constant):
    name = "relax.constant"


def array_of(value: SSAValue) -> Array | None:
    """The elements of a value that is a constant."""
    return value.owner.array if isinstance(value.owner, ConstantOp) else None


def scalar_of(value: SSAValue) -> Any:
    """The Python number in a constant of one element, else None."""
    if tensor_of(value).size != 1 or (array := array_of(value)) is None:
        return None
    return float(array.flat[0]) if array.dtype.name in dtypes.FLOATS else int(array.flat[0])


def weight_table(module: Operation) -> dict[str, Array]:
    """The arrays that a module's text leaves out, by name."""
    weights = (op.value.data for op in module.walk() if isinstance(op, Constant))
    return {w.name: w.array for w in weights if w.literal is None and w.array is not None}


def attach_weights(module: Operation, table: Mapping[str, Array]) -> None:
    """Give a parsed module the arrays that its text only names."""
    for op in module.walk():
        if isinstance(op, Constant) and op.array is None and (name := op.value.data.name) in table:
            array, tensor = table[name], tensor_of(op.result)
            if Tensor(array.shape, array.dtype.name) != tensor:
                raise Error(
                    f"weight {name!r} should be <{tensor}>, not {array.dtype}{list(array.shape)}"
                )
            op.value = WeightAttr(Weight(name, array))
