"""The attributes that the dialects share, and `PlainOp`, the base of all their operations."""

from __future__ import annotations

from abc import ABC, ABCMeta, abstractmethod
from collections.abc import Generator, Iterable, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

from xdsl.dialects import builtin
from xdsl.dialects.builtin import (
    UNKNOWN_LOC,
    ArrayAttr,
    FusedLoc,
    LocationAttr,
    NameLoc,
    NoneAttr,
    StringAttr,
)
from xdsl.ir import Attribute, Block, Data, Operation, OpResult, Region, SSAValue, SSAValues
from xdsl.irdl import BaseAttr, IRDLOperation, irdl_attr_definition
from xdsl.irdl.operations import (
    BeforeVariadicSingleAccessor,
    UniqueVariadicAccessor,
    VarIRConstruct,
)
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim

if TYPE_CHECKING:
    from xdsl.parser import AttrParser, Parser

_T = TypeVar("_T")

DTYPE_NAMES = {
    "bool": "i1",
    "bfloat16": "bf16",
    **{f"float{bits}": f"f{bits}" for bits in (16, 32, 64)},
    **{dtype: f"i{dtype[3:]}" for dtype in dtypes.SIGNED},
    **{dtype: f"ui{dtype[4:]}" for dtype in dtypes.UNSIGNED},
}
_DTYPES = {text: dtype for dtype, text in DTYPE_NAMES.items()}


def parse_dtype(parser: AttrParser) -> str:
    text = parser.parse_optional_keyword_in(_DTYPES.keys())
    return _DTYPES[text] if text else parser.raise_error("expected an element type, such as f32")


def verify_shape(shape: Sequence[Dim]) -> None:
    if any(isinstance(dim, int) and not 0 <= dim < 1 << 63 for dim in shape):
        raise VerifyException(
            f"shape {sym.dims_text(shape)} has a negative or impossible dimension"
        )
    if any(name.startswith("%") for name in sym.variables(*shape)):
        raise VerifyException(f"shape {sym.dims_text(shape)} depends on a loop variable")


class Plain(Data[_T], ABC):
    """A Python value. Inside an operation's own syntax it is written without its attribute name."""

    def __post_init__(self) -> None:
        self.verify()  # xDSL's version also checks the class, at several times the cost.

    @classmethod
    @abstractmethod
    def parse_bare(cls, parser: AttrParser) -> _T: ...

    @abstractmethod
    def print_bare(self, printer: Printer) -> None: ...

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> _T:
        with parser.in_angle_brackets():
            return cls.parse_bare(parser)

    def print_parameter(self, printer: Printer) -> None:
        with printer.in_angle_brackets():
            self.print_bare(printer)


@irdl_attr_definition
class DimAttr(Plain[int | sym.Sym]):
    name = "tir.dim"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Dim:
        return sym.parse_dim(parser)

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(str(self.data))


@irdl_attr_definition
class DimsAttr(Plain[tuple[int | sym.Sym, ...]]):
    name = "tir.dims"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Dim, ...]:
        return sym.parse_dims(parser)

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(sym.dims_text(self.data))


@irdl_attr_definition
class RealAttr(Plain[float]):
    name = "tir.real"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> float:
        return float(parse_number(parser))

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(number_text(float(self.data)))


@irdl_attr_definition
class TextsAttr(Plain[tuple[str, ...]]):
    name = "tir.texts"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[str, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: sym.parse_text(parser)))

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(f"[{', '.join(map(sym.quoted, self.data))}]")


@irdl_attr_definition
class DTypeAttr(Plain[str]):
    name = "tir.dtype"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> str:
        return parse_dtype(parser)

    def print_bare(self, printer: Printer) -> None:
        printer.print_string(DTYPE_NAMES[self.data])


ATTRIBUTES = (DimAttr, DimsAttr, RealAttr, TextsAttr, DTypeAttr)


def number_text(value: float) -> str:
    """A literal that parses back to the same number. A float needs its point, even in `1e-05`."""
    text = repr(int(value) if isinstance(value, bool) else value)
    return text.replace("e", ".0e") if "e" in text and "." not in text else text


def parse_number(parser: AttrParser) -> int | float:
    sign = -1 if parser.parse_optional_punctuation("-") else 1
    word = parser.parse_optional_keyword_in(("inf", "nan"))
    return sign * (float(word) if word else parser.parse_number())


# The most ONNX nodes that a location names. Without a limit, fusing a long chain is quadratic.
_MOST_NODES = 256
_NONE = NoneAttr()


def _unchecked(kind: type[_T], **parameters: Attribute) -> _T:
    """A location. xDSL's constructor would check its parameters, which takes most of the time."""
    made = object.__new__(kind)
    vars(made).update(parameters)
    return made


@lru_cache(maxsize=4 * _MOST_NODES)
def _named_place(node: str) -> NameLoc:
    return _unchecked(NameLoc, desc=StringAttr(node), location=_NONE)


def located_at(nodes: Iterable[str]) -> LocationAttr:
    """The location that says which nodes of the model an operation came from."""
    names = list(map(_named_place, dict.fromkeys(nodes)))
    del names[_MOST_NODES // 2 : -_MOST_NODES // 2]
    if len(names) > 1:
        return _unchecked(FusedLoc, locations=ArrayAttr(names), metadata=_NONE)
    return names[0] if names else builtin.UnknownLoc()


def nodes_of(*ops: Operation) -> tuple[str, ...]:
    places: list[Attribute] = []
    for where in (op.location for op in ops):
        fused = isinstance(where, FusedLoc)
        places += cast("ArrayAttr[Attribute]", where.locations).data if fused else [where]
    return tuple(dict.fromkeys(place.desc.data for place in places if isinstance(place, NameLoc)))


def parse_value(parser: Parser) -> SSAValue:
    """An operand that is already defined, so that its type need not be written again."""
    operand = parser.parse_unresolved_operand()
    values = parser.ssa_values.get(operand.operand_name, ())
    if operand.index >= len(values):
        parser.raise_error(f"%{operand.operand_name} is not defined", operand.span)
    return values[operand.index]


def print_arguments(printer: Printer, block: Block) -> None:
    with printer.in_parens():
        printer.print_list(block.args, printer.print_block_argument)


def parse_arguments(parser: Parser) -> list[Parser.Argument]:
    parens = parser.Delimiter.PAREN
    return parser.parse_optional_comma_separated_list(parens, parser.parse_argument) or []


def print_body(printer: Printer, region: Region) -> None:
    printer.print_string(" ")
    printer.print_region(region, print_entry_block_args=False, print_empty_block=False)


def within(op: Operation) -> list[Operation]:
    """The operations in an operation's regions, in order. It is quicker than xDSL's `walk`."""
    found: list[Operation] = []
    for region in op.regions:
        for block in region.blocks:
            inner = block.first_op
            while inner is not None:
                found.append(inner)
                if inner.regions:
                    found += within(inner)
                inner = inner._next_op  # pyright: ignore[reportPrivateUsage]
    return found


_ERASED = ContextVar[list[Operation] | None]("erased", default=None)


@contextmanager
def freeing_erased() -> Generator[None]:
    """Frees the operations that a block erases when it ends. Nothing may look at them after that.

    An operation and its results refer to each other, so otherwise they wait for the garbage
    collector, which a compile pauses. That would be a third of its Python objects.
    """
    token = _ERASED.set(erased := list[Operation]())
    try:
        yield
    finally:
        _ERASED.reset(token)
    free(erased)


def free(ops: Iterable[Operation]) -> None:
    """Breaks the cycles in these operations and all inside them. Nothing may use them after."""
    for op in [inner for outer in ops for inner in (outer, *within(outer))]:
        vars(op).clear()


_item = cast(Any, tuple).__getitem__


def _quicker(member: object) -> object:
    """The commonest of xDSL's accessors, such as `op.result`, in one call instead of five."""
    match member:
        case UniqueVariadicAccessor(construct=VarIRConstruct.OPERAND, num_defs=1):
            return property(attrgetter("_operands"))
        case UniqueVariadicAccessor(construct=VarIRConstruct.RESULT, num_defs=1):
            return property(attrgetter("results"))
        case BeforeVariadicSingleAccessor(construct=VarIRConstruct.RESULT, idx=index):
            return property(lambda op: _item(op.results, index))
        case _:
            return member


class _OpClass(ABCMeta):
    # Operations have no virtual subclasses, and looking for one makes `isinstance` far slower.
    __instancecheck__ = type.__instancecheck__

    def __setattr__(cls, name: str, value: object) -> None:
        super().__setattr__(name, _quicker(value))


class PlainOp(IRDLOperation, ABC, metaclass=_OpClass):
    """An operation whose properties are plain values, and whose syntax follows from them:

        %r = dialect.name @symbol(%a, %b) {property = value} (%arg : type) { ... } : type

    Any part is left out when there is nothing in it, and so is a property at its default.
    """

    SYMBOL: ClassVar[str | None] = None
    """The string property that is written as `@symbol`."""

    # As xDSL's, but without a call into Python.
    __eq__, __hash__ = cast(Any, object.__eq__), object.__hash__

    @classmethod
    @cache
    def property_types(cls) -> dict[str, type[Data[Any]]]:
        definitions = cls.get_irdl_definition().properties
        return {name: cast(BaseAttr[Any], p.constr).attr for name, p in definitions.items()}

    @classmethod
    @cache
    def defaults(cls) -> dict[str, Attribute]:
        definitions = cls.get_irdl_definition().properties.items()
        return {name: p.default_value for name, p in definitions if p.default_value is not None}

    @classmethod
    def make(
        cls,
        operands: Sequence[SSAValue] = (),
        result_types: Sequence[Attribute] = (),
        regions: Sequence[Region] = (),
        **options: Any,
    ) -> Self:
        kinds = cls.property_types()
        properties = dict(cls.defaults())
        for name, value in options.items():
            properties[name] = kinds[name](
                tuple(cast(Any, value)) if type(value) is list else value
            )
        # As `create`, in half the time: there are no successors, and the defaults are filled in.
        op = cls.__new__(cls)
        op.properties, op.attributes, op.location, op.regions = properties, {}, UNKNOWN_LOC, ()
        op.results = SSAValues([OpResult(kind, op, n) for n, kind in enumerate(result_types)])
        if operands:
            op.operands = operands
        for region in regions:
            op.add_region(region)
        return op

    def erase(self, safe_erase: bool = True, drop_references: bool = True) -> None:
        super().erase(safe_erase, drop_references)
        if (erased := _ERASED.get()) is not None:
            erased.append(self)

    @property
    def options(self) -> dict[str, Any]:
        """The properties, as Python values."""
        return {name: x.data for name, x in cast("dict[str, Any]", self.properties).items()}

    def print(self, printer: Printer) -> None:
        if self.SYMBOL:
            printer.print_string(" ")
            printer.print_symbol_name(self.options[self.SYMBOL])
        if self.operands:
            printer.print_operands(self.operands)
        shown = [
            name
            for name in self.property_types()
            if name != self.SYMBOL
            and self.properties.get(name) not in (None, self.defaults().get(name))
        ]
        if shown or self.regions:
            printer.print_string(" {")
            printer.print_list(shown, lambda name: self._print_property(printer, name))
            printer.print_string("}")
        for position, region in enumerate(self.regions):
            printer.print_string(" else" if position else "")
            if region.block.args:
                printer.print_string(" args")
                print_arguments(printer, region.block)
            print_body(printer, region)
        if self.results:
            printer.print_string(" : ")
            printer.print_list(self.result_types, printer.print_attribute)

    def _print_property(self, printer: Printer, name: str) -> None:
        printer.print_string(f"{name} = ")
        if isinstance(value := self.properties[name], Plain):
            value.print_bare(printer)
        else:
            printer.print_attribute(value)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        symbol = {cls.SYMBOL: parser.parse_symbol_name().data} if cls.SYMBOL else {}
        parens, braces = parser.Delimiter.PAREN, parser.Delimiter.BRACES
        operands = parser.parse_optional_comma_separated_list(parens, lambda: parse_value(parser))
        given = parser.parse_optional_comma_separated_list(
            braces, lambda: cls._parse_property(parser)
        )
        regions: list[Region] = []
        for _ in cls.get_irdl_definition().regions:
            if regions:
                parser.parse_keyword("else")
            arguments = parse_arguments(parser) if parser.parse_optional_keyword("args") else []
            regions.append(parser.parse_region(arguments))
        types: list[Attribute] = []
        while parser.parse_optional_punctuation("," if types else ":"):
            types.append(parser.parse_type())
        return cls.make(operands or (), types, regions, **symbol | dict(given or []))

    @classmethod
    def _parse_property(cls, parser: Parser) -> tuple[str, Any]:
        name = parser.parse_identifier()
        if (kind := cls.property_types().get(name)) is None:
            parser.raise_error(f"{cls.name} has no property '{name}'")
        parser.parse_punctuation("=")
        if issubclass(kind, Plain):
            return name, kind.parse_bare(parser)
        return name, parser.parse_str_literal()
