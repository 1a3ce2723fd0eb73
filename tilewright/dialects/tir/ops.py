"""The operations inside a `tir.func`. `stmt.py` and `expr.py` say what each one means."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast, get_args

from xdsl.dialects import builtin
from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Attribute, Block, Data, Operation, Region, SSAValue, TypeAttribute
from xdsl.irdl import (
    VarOperand,
    irdl_attr_definition,
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
)
from xdsl.printer import Printer
from xdsl.traits import (
    ConditionallySpeculatable,
    EffectInstance,
    MemoryEffect,
    MemoryEffectKind,
    MemoryReadEffect,
    MemoryWriteEffect,
    NoMemoryEffect,
    NoTerminator,
    RecursiveMemoryEffect,
)
from xdsl.utils.exceptions import VerifyException

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import (
    DTYPE_NAMES,
    DimAttr,
    DimsAttr,
    PlainOp,
    parse_dtype,
    parse_value,
    print_body,
    verify_shape,
)
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir.expr import Scope
from tilewright.dialects.tir.stmt import COMBINERS, MOST_STAGES, LoopKind

if TYPE_CHECKING:
    from xdsl.parser import AttrParser, Parser

VALUE_TYPES: dict[str, Attribute] = {
    "bool": builtin.i1,
    "float16": builtin.f16,
    "bfloat16": builtin.bf16,
    "float32": builtin.f32,
    "float64": builtin.f64,
    **{dtype: builtin.IntegerType(8 * dtypes.itemsize(dtype)) for dtype in dtypes.INTEGERS},
}
"""The `arith` type of each dtype. Integers are signless: `divsi` and `divui` carry the sign."""


_WITH_LANES = ("vectorized", "blocks", "pipelined")


class BufferLayout(NamedTuple):
    shape: tuple[Dim, ...]
    dtype: str
    scope: Scope = "global"


@irdl_attr_definition
class BufferType(Data[BufferLayout], TypeAttribute):
    name = "tir.buffer"

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> BufferLayout:
        with parser.in_angle_brackets():
            shape = sym.parse_dims(parser)
            parser.parse_punctuation(",")
            dtype = parse_dtype(parser)
            if not parser.parse_optional_punctuation(","):
                return BufferLayout(shape, dtype)
            return BufferLayout(shape, dtype, cast(Scope, parser.parse_keyword_in(get_args(Scope))))

    def print_parameter(self, printer: Printer) -> None:
        shape, dtype, scope = self.data
        where = "" if scope == "global" else f", {scope}"
        printer.print_string(f"<{sym.dims_text(shape)}, {DTYPE_NAMES[dtype]}{where}>")

    def verify(self) -> None:
        verify_shape(self.data.shape)


def _parse_axis(parser: Parser) -> tuple[Dim, Dim]:
    name = sym.parse_loop_variable(parser) or parser.raise_error("expected a name such as %i")
    parser.parse_punctuation("<")
    return sym.var(name), sym.parse_dim(parser)


def _verify_variables(variables: Sequence[Dim]) -> None:
    names = {sym.name_of(variable) or "" for variable in variables}
    if len(names) < len(variables) or not all(name.startswith("%") for name in names):
        raise VerifyException("loop variables must be distinct names such as %i")


def _conditions_text(conditions: Sequence[Dim]) -> str:
    comparisons = (f"{left} >= {right}" for left, right in map(sym.sides, conditions))
    return f"({', '.join(comparisons)})"


def _parse_conditions(parser: Parser) -> list[Dim]:
    def one() -> Dim:
        left = sym.parse_dim(parser)
        parser.parse_punctuation(">")
        parser.parse_punctuation("=")
        return left - sym.parse_dim(parser)

    return parser.parse_comma_separated_list(parser.Delimiter.PAREN, one)


class _AllocatesResult(MemoryEffect):
    """Unlike xDSL's `MemoryAllocEffect`, this names the buffer, so `dce` erases an unused one."""

    @classmethod
    def get_effects(cls, op: Operation) -> set[EffectInstance]:
        return {EffectInstance(MemoryEffectKind.ALLOC, op.results[0])}


class _StaysWithItsVariables(ConditionallySpeculatable):
    """Keeps `tir.index %i` in the loop over `%i`, which no operand would tell xDSL to do."""

    @classmethod
    def is_speculatable(cls, op: Operation) -> bool:
        dims = op.conditions.data if isinstance(op, TestOp) else [cast(IndexOp, op).value.data]
        if isinstance(loop := op.parent_op(), ForOp):
            return str(loop.variable.data) not in sym.variables(*dims)
        return False


@irdl_op_definition
class BlockOp(PlainOp):
    """`tir.block "name" spatial(%i < 4) reduce(%k < n) { ...; tir.store ... }`"""

    name = "tir.block"
    label = prop_def(StringAttr)
    axes = prop_def(DimsAttr)
    extents = prop_def(DimsAttr)
    spatial = prop_def(DimAttr)
    """How many of the axes are spatial. The reduction axes follow."""
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_string_literal(self.label.data)
        axes = [f"{a} < {n}" for a, n in zip(self.axes.data, self.extents.data, strict=True)]
        count: int = self.options["spatial"]
        for keyword, group in (("spatial", axes[:count]), ("reduce", axes[count:])):
            printer.print_string(f" {keyword}({', '.join(group)})" if group else "")
        print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        label = parser.parse_str_literal()
        spatial, reduce = (
            parser.parse_comma_separated_list(parser.Delimiter.PAREN, lambda: _parse_axis(parser))
            if parser.parse_optional_keyword(keyword)
            else []
            for keyword in ("spatial", "reduce")
        )
        return cls.make(
            regions=[parser.parse_region([])],
            label=label,
            axes=[axis for axis, _ in spatial + reduce],
            extents=[extent for _, extent in spatial + reduce],
            spatial=len(spatial),
        )

    def verify_(self) -> None:
        axes = self.axes.data
        _verify_variables(axes)
        if len(axes) != len(self.extents.data) or self.spatial.data not in range(len(axes) + 1):
            raise VerifyException("the axes, their extents and the spatial count do not agree")


@irdl_op_definition
class ForOp(PlainOp):
    """`tir.for %i < n`, then any kind, such as `parallel`, `vectorized(8)` or `blocks(128)`."""

    name = "tir.for"
    variable = prop_def(DimAttr)
    extent = prop_def(DimAttr)
    kind = prop_def(StringAttr)
    lanes = prop_def(DimAttr, default_value=DimAttr(0))
    body = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    @classmethod
    def over(cls, name: str, extent: Dim, kind: LoopKind, body: Block, lanes: int = 0) -> Self:
        options = {"variable": sym.var(name), "extent": extent, "kind": kind, "lanes": lanes}
        return cls.make((), (), [Region(body)], **options)

    def print(self, printer: Printer) -> None:
        kind = "" if self.kind.data == "serial" else f" {self.kind.data}"
        lanes = f"({self.lanes.data})" if self.kind.data in _WITH_LANES else ""
        printer.print_string(f" {self.variable.data} < {self.extent.data}{kind}{lanes}")
        print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        variable, extent = _parse_axis(parser)
        kind, lanes = parser.parse_optional_keyword_in(get_args(LoopKind)) or "serial", 0
        if kind in _WITH_LANES:
            with parser.in_parens():
                lanes = parser.parse_integer()
        body = parser.parse_region([])
        return cls.make(regions=[body], variable=variable, extent=extent, kind=kind, lanes=lanes)

    def verify_(self) -> None:
        _verify_variables([self.variable.data])
        if self.kind.data not in get_args(LoopKind) or not isinstance(self.lanes.data, int):
            raise VerifyException(f"unknown kind of loop: {self.kind.data}({self.lanes.data})")
        if self.kind.data == "pipelined" and not 2 <= self.lanes.data <= MOST_STAGES:
            raise VerifyException(f"a pipeline has 2 to {MOST_STAGES} stages")


@irdl_op_definition
class IfOp(PlainOp):
    name = "tir.if"
    condition = operand_def(builtin.i1)
    then = region_def("single_block")
    otherwise = region_def("single_block")
    traits = traits_def(NoTerminator(), RecursiveMemoryEffect())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_operand(self.condition)
        print_body(printer, self.then)
        if self.otherwise.block.ops:
            printer.print_string(" else")
            print_body(printer, self.otherwise)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        condition, then = parse_value(parser), parser.parse_region([])
        has_else = parser.parse_optional_keyword("else")
        return cls.make(
            [condition], (), [then, parser.parse_region([]) if has_else else Region(Block())]
        )


@irdl_op_definition
class AllocOp(PlainOp):
    name = "tir.alloc"
    buffer = result_def(BufferType)
    in_memory = prop_def(DimAttr, default_value=DimAttr(0))
    traits = traits_def(_AllocatesResult())

    @property
    def layout(self) -> BufferLayout:
        return self.buffer.type.data


@irdl_op_definition
class BarrierOp(PlainOp):
    name = "tir.barrier"
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())  # On behalf of the other threads.


@irdl_op_definition
class WaitOp(PlainOp):
    name = "tir.wait"
    pending = prop_def(DimAttr)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def verify_(self) -> None:
        if self.pending.data not in range(MOST_STAGES):
            raise VerifyException(f"0 to {MOST_STAGES - 1} groups may be pending")


@irdl_op_definition
class ArriveOp(PlainOp):
    name = "tir.arrive"
    counters = operand_def(BufferType)
    last = operand_def(BufferType)
    index = prop_def(DimAttr)
    count = prop_def(DimAttr)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def verify_(self) -> None:
        counters, last = (cast(BufferType, x.type).data for x in self.operands)
        if (len(counters.shape), counters.dtype, counters.scope) != (1, "uint32", "counters"):
            raise VerifyException("the counters must be a vector of ui32 in the scope `counters`")
        if last != BufferLayout((), "bool", "local"):
            raise VerifyException("the flag must be a local buffer of one i1")


@irdl_op_definition
class AllReduceOp(PlainOp):
    name = "tir.all_reduce"
    buffer = operand_def(BufferType)
    combiner = prop_def(StringAttr)
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())

    def verify_(self) -> None:
        layout = cast(BufferType, self.buffer.type).data
        if self.combiner.data not in COMBINERS:
            raise VerifyException(f"unknown combiner {self.combiner.data}")
        if layout.scope != "local" or sym.variables(*layout.shape):
            raise VerifyException("only a local buffer of constant size can be reduced")


@irdl_op_definition
class PrefetchOp(PlainOp):
    """It declares no memory effect, because `dce` would erase an operation that only reads."""

    name = "tir.prefetch"
    buffer = operand_def(BufferType)
    offset = prop_def(DimAttr)
    level = prop_def(DimAttr, default_value=DimAttr(2))

    def verify_(self) -> None:
        if self.level.data not in (1, 2):
            raise VerifyException(f"the level of the cache must be 1 or 2, not {self.level.data}")


@irdl_op_definition
class IndexOp(PlainOp):
    """`tir.index %i + 1`: an index expression as an i64."""

    name = "tir.index"
    value = prop_def(DimAttr)
    result = result_def(builtin.i64)
    traits = traits_def(NoMemoryEffect(), _StaysWithItsVariables())

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.value.data}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.make(result_types=[builtin.i64], value=sym.parse_dim(parser))


@irdl_op_definition
class TestOp(PlainOp):
    """`tir.test (%i >= 1, n >= %i)`: whether all of the comparisons hold."""

    name = "tir.test"
    conditions = prop_def(DimsAttr)
    result = result_def(builtin.i1)
    traits = traits_def(NoMemoryEffect(), _StaysWithItsVariables())

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {_conditions_text(self.conditions.data)}")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        return cls.make(result_types=[builtin.i1], conditions=_parse_conditions(parser))


class Access(PlainOp):
    """`%buffer[%i + 1, at(%value)]`, where `at` marks an index that is computed from data."""

    indices = prop_def(DimsAttr)
    computed_axes = prop_def(DimsAttr, default_value=DimsAttr(()))

    if TYPE_CHECKING:  # Each subclass declares it, since it has to be the last operand.
        computed: VarOperand

    @property
    def layout(self) -> BufferLayout:
        return cast(BufferType, self.operands[0].type).data

    @property
    def subscripts(self) -> list[Dim | SSAValue]:
        axes = self.computed_axes.data
        computed = dict(zip(axes, self.operands[len(self.operands) - len(axes) :], strict=True))
        return [computed.get(axis, index) for axis, index in enumerate(self.indices.data)]

    @classmethod
    def at(
        cls,
        operands: Sequence[SSAValue],
        subscripts: Sequence[Dim | SSAValue],
        result_types: Sequence[Attribute] = (),
        **options: Any,
    ) -> Self:
        computed = {axis: s for axis, s in enumerate(subscripts) if isinstance(s, SSAValue)}
        indices = [0 if isinstance(s, SSAValue) else s for s in subscripts]
        operands = [*operands, *computed.values()]
        return cls.make(
            operands, result_types, indices=indices, computed_axes=list(computed), **options
        )

    def prepend_index(self, index: Dim) -> None:
        """For when the buffer gains a leading axis."""
        self.indices = DimsAttr((index, *self.indices.data))
        self.computed_axes = DimsAttr(tuple(axis + 1 for axis in self.computed_axes.data))

    def print_element(self, printer: Printer) -> None:
        def one(subscript: Dim | SSAValue) -> None:
            if isinstance(subscript, SSAValue):
                printer.print_string("at")
                printer.print_operands([subscript])
            else:
                printer.print_string(str(subscript))

        printer.print_operand(self.operands[0])
        with printer.in_square_brackets():
            printer.print_list(self.subscripts, one)

    @staticmethod
    def parse_element(parser: Parser) -> tuple[SSAValue, list[Dim | SSAValue]]:
        def one() -> Dim | SSAValue:
            if not parser.parse_optional_keyword("at"):
                return sym.parse_dim(parser)
            with parser.in_parens():
                return parse_value(parser)

        buffer = parse_value(parser)
        if not isinstance(buffer.type, BufferType):
            parser.raise_error("expected a buffer")
        return buffer, parser.parse_comma_separated_list(parser.Delimiter.SQUARE, one)

    def verify_element(self, value: SSAValue) -> None:
        shape, dtype, _ = self.layout
        if len(self.indices.data) != len(shape):
            raise VerifyException(f"{len(self.indices.data)} indices for rank {len(shape)}")
        axes = self.computed_axes.data
        ordered = list(axes) == [n for n in range(len(shape)) if n in axes]
        if not ordered or len(axes) != len(self.computed):
            raise VerifyException("each computed index needs an axis of its own, in order")
        if value.type != VALUE_TYPES[dtype]:
            raise VerifyException(f"a value of type {value.type} for a buffer of {dtype}")
        if any(isinstance(s, SSAValue) and s.type != builtin.i64 for s in self.subscripts):
            raise VerifyException("a computed index must be an i64")
        if axes and self.layout.scope == "swizzled":
            raise VerifyException("a swizzled buffer takes no computed index")


@irdl_op_definition
class LoadOp(Access):
    """`tir.load %x[%i - 1] if (%i >= 1)`, which is 0 where the condition fails."""

    name = "tir.load"
    buffer = operand_def(BufferType)
    computed = var_operand_def()
    where = prop_def(DimsAttr, default_value=DimsAttr(()))
    result = result_def()
    traits = traits_def(MemoryReadEffect())

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        self.print_element(printer)
        printer.print_string(f" if {_conditions_text(self.where.data)}" if self.where.data else "")

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        buffer, subscripts = cls.parse_element(parser)
        where = _parse_conditions(parser) if parser.parse_optional_keyword("if") else []
        result = VALUE_TYPES[cast(BufferType, buffer.type).data.dtype]
        return cls.at([buffer], subscripts, [result], where=where)

    def verify_(self) -> None:
        self.verify_element(self.result)


@irdl_op_definition
class StoreOp(Access):
    """`tir.store %v, %y[%i]`, or with a combiner `tir.store add %v, %y[%i]`."""

    name = "tir.store"
    buffer = operand_def(BufferType)
    value = operand_def()
    computed = var_operand_def()
    combiner = prop_def(StringAttr, default_value=StringAttr(""))
    traits = traits_def(MemoryReadEffect(), MemoryWriteEffect())  # It reads if it has a combiner.

    def print(self, printer: Printer) -> None:
        printer.print_string(f" {self.combiner.data} " if self.combiner.data else " ")
        printer.print_operand(self.value)
        printer.print_string(", ")
        self.print_element(printer)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        combiner = parser.parse_optional_keyword_in(COMBINERS) or ""
        value = parse_value(parser)
        parser.parse_punctuation(",")
        buffer, subscripts = cls.parse_element(parser)
        return cls.at([buffer, value], subscripts, combiner=combiner)

    def verify_(self) -> None:
        self.verify_element(self.value)
        if self.layout.scope == "constant":
            raise VerifyException("a constant buffer cannot be written")
        combiner, dtype = self.combiner.data, self.layout.dtype
        if combiner not in ("", *COMBINERS) or (
            combiner == "maxnum" and dtype not in dtypes.FLOATS
        ):
            raise VerifyException(f"cannot combine {dtype} by {combiner}")


def loops_around(op: Operation) -> list[ForOp]:
    """The loops that contain an operation, from the outermost."""
    if (parent := op.parent_op()) is None:
        return []
    return [*loops_around(parent), parent] if isinstance(parent, ForOp) else loops_around(parent)


def substitute(body: Block, values: Mapping[str, Dim]) -> None:
    """Replace variables by expressions in every index, extent and condition of a body."""
    for op in body.walk():
        for name, old in op.properties.items():
            if isinstance(old, DimAttr):
                op.properties[name] = DimAttr(sym.substitute(old.data, values))
            elif isinstance(old, DimsAttr):
                op.properties[name] = DimsAttr(tuple(sym.substitute(x, values) for x in old.data))


OPERATIONS: list[type[Operation]] = [
    *(BlockOp, ForOp, IfOp, AllocOp, BarrierOp, WaitOp, ArriveOp, AllReduceOp),
    *(PrefetchOp, IndexOp, TestOp, LoadOp, StoreOp),
]
