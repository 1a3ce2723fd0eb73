"""The tensor type, and the base of the operations that compute one tensor from others."""

from __future__ import annotations

from abc import ABC
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Self, cast

from xdsl.ir import Data, SSAValue, TypeAttribute
from xdsl.irdl import irdl_attr_definition, result_def, traits_def, var_operand_def
from xdsl.printer import Printer
from xdsl.traits import Pure
from xdsl.utils.exceptions import VerifyException

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DTYPE_NAMES, PlainOp, parse_dtype, verify_shape
from tilewright.dialects.symbolic import Dim

if TYPE_CHECKING:
    from xdsl.parser import AttrParser


class Tensor(NamedTuple):
    shape: tuple[Dim, ...]
    dtype: str

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return sym.product(self.shape)

    @property
    def nbytes(self) -> Dim:
        return self.size * dtypes.itemsize(self.dtype)

    def substitute(self, dims: Mapping[str, Dim]) -> Tensor:
        return self.with_shape([sym.substitute(dim, dims) for dim in self.shape])

    def with_shape(self, shape: Sequence[Dim]) -> Tensor:
        return Tensor(tuple(shape), self.dtype)

    def __str__(self) -> str:
        return f"{sym.dims_text(self.shape)}, {DTYPE_NAMES[self.dtype]}"


@irdl_attr_definition
class TensorType(Data[Tensor], TypeAttribute):
    """`!relax.tensor<[batch, past + seq, 64], f32>`, always row-major."""

    name = "relax.tensor"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> Tensor:
        with parser.in_angle_brackets():
            shape = sym.parse_dims(parser)
            parser.parse_punctuation(",")
            return Tensor(shape, parse_dtype(parser))

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.data}>")

    def verify(self) -> None:
        verify_shape(self.data.shape)


type_of = lru_cache(maxsize=4096)(TensorType)
"""As `TensorType`, but each is made and verified only once."""


def tensor_of(value: SSAValue[Any]) -> Tensor:
    return value.type.data


def shape_of(value: SSAValue) -> tuple[Dim, ...]:
    return tensor_of(value).shape


def dtype_of(value: SSAValue) -> str:
    return tensor_of(value).dtype


def require(condition: object, message: str) -> None:
    if not condition:
        raise VerifyException(message)


def require_axis(x: Tensor, axis: int) -> None:
    require(0 <= axis < x.rank, f"axis {axis} is out of range for rank {x.rank}")


def require_float(*tensors: Tensor) -> None:
    require(tensors[0].dtype in dtypes.FLOATS, f"needs floats, not {tensors[0].dtype}")
    same_dtype(*tensors)


def same_dtype(*tensors: Tensor) -> str:
    found = list(dict.fromkeys(tensor.dtype for tensor in tensors))
    require(len(found) == 1, f"element types differ: {' and '.join(found)}")
    return found[0]


def product_dtype(a: Tensor, b: Tensor, dtype: str, bound: int) -> str:
    """The type of a sum of products, whose factors are first cast to `dtype` if that is given."""
    require(bound in range(128 if b.dtype == "int8" else 1), f"cannot bound {b.dtype} by {bound}")
    if not dtype:
        return same_dtype(a, b)
    integers = {a.dtype, b.dtype, dtype} <= set(dtypes.INTEGERS)
    floats = dtype == "float32" and {a.dtype, b.dtype} <= {"float32", "bfloat16"}
    require(integers or floats, f"cannot sum products of {a.dtype} and {b.dtype} as {dtype}")
    return dtype


def replaced(items: Sequence[Any], axis: int, item: Any) -> tuple[Any, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


class TensorOp(PlainOp, ABC):
    """A pure operation, given by two static functions that take its properties by keyword.

    `infer(*tensors)` is the shape rule, and rejects what is not valid.
    `define(builder, out, *buffers)` is the loop-level definition.
    """

    inputs = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    if TYPE_CHECKING:  # xDSL would take these for parts of the operation.
        infer: ClassVar[Callable[..., Tensor]]
        define: ClassVar[Callable[..., None]]

    @classmethod
    def of(cls, *operands: SSAValue, **options: Any) -> Self:
        defaults = {name: cast(Any, value).data for name, value in cls.defaults().items()}
        result = cls.infer(*map(tensor_of, operands), **defaults | options)
        return cls.make(operands, [type_of(result)], **options)

    def verify_(self) -> None:
        try:
            inferred = type(self).infer(*map(tensor_of, self.operands), **self.options)
        except TypeError as error:
            raise VerifyException(f"wrong operands or properties: {error}") from error
        require(inferred == tensor_of(self.result), f"the result's type should be <{inferred}>")
