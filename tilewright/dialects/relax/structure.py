"""Functions, calls, control flow, and the operations that bind and check dimensions.

A dimension is in scope from the operation that binds it. A function binds those of its
arguments, and `relax.if` and `relax.loop` bind the new ones in their arguments and results.
"""

from __future__ import annotations

from abc import ABC
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import zip_longest
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from xdsl.dialects.builtin import StringAttr
from xdsl.ir import Block, Operation, SSAValue
from xdsl.irdl import (
    irdl_op_definition,
    operand_def,
    prop_def,
    region_def,
    result_def,
    traits_def,
    var_operand_def,
    var_result_def,
)
from xdsl.printer import Printer
from xdsl.traits import IsolatedFromAbove, IsTerminator, Pure, SymbolOpInterface, SymbolTable
from xdsl.utils.exceptions import VerifyException

from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir
from tilewright.dialects.attributes import (
    DimAttr,
    DimsAttr,
    PlainOp,
    TextsAttr,
    parse_arguments,
    print_arguments,
    print_body,
    within,
)
from tilewright.dialects.relax.tensor import Tensor, TensorType, require, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim

if TYPE_CHECKING:
    from xdsl.parser import Parser

NO_AXIS = -1
_LISTS = ("squeezed", "states", "rooms")


class Function(PlainOp, ABC):
    """`@main(%x : type) ["x"] -> ["y"] { ... }`. The names that callers use are optional."""

    sym_name = prop_def(StringAttr)
    input_names = prop_def(TextsAttr, default_value=TextsAttr(()))
    output_names = prop_def(TextsAttr, default_value=TextsAttr(()))
    weights = prop_def(DimAttr, default_value=DimAttr(0))
    """How many of the last arguments are weights, which stay the same from run to run."""
    squeezed = prop_def(DimsAttr, default_value=DimsAttr(()))
    """For each result, a bit for each axis that the caller does not see when it is 1."""
    states = prop_def(DimsAttr, default_value=DimsAttr(()))
    """For each state, the axis along which it grows, or -1. The last arguments are the states, and
    the last results are their values for the next run."""
    rooms = prop_def(DimsAttr, default_value=DimsAttr(()))
    """For each state that is appended to in place, a dimension: how many positions its memory has
    along that axis, which is never too few. It is 0 for any other state."""
    body = region_def("single_block")
    traits = traits_def(IsolatedFromAbove(), SymbolOpInterface())

    @property
    def returned(self) -> tuple[SSAValue, ...]:
        return yielded(self.body.block)

    @property
    def state_arguments(self) -> tuple[SSAValue, ...]:
        arguments = self.body.block.args
        return arguments[len(arguments) - len(self.states.data) :]

    @property
    def state_rooms(self) -> tuple[Dim, ...]:
        return self.rooms.data or (0,) * len(self.states.data)

    def _bound_with(self, dims: Sequence[Dim]) -> set[str]:
        """The symbols of the operations that bind any of these dimensions."""
        each = (set(bound_symbols(op)) for op in self.body.block.ops)
        return set[str]().union(*(names for names in each if names & sym.variables(*dims)))

    def print(self, printer: Printer) -> None:
        printer.print_string(" ")
        printer.print_symbol_name(self.sym_name)
        print_arguments(printer, self.body.block)
        if self.input_names.data or self.output_names.data:
            printer.print_string(" names ")
            self.input_names.print_bare(printer)
            printer.print_string(" -> ")
            self.output_names.print_bare(printer)
        printer.print_string(f" weights {self.weights.data}" if self.weights.data else "")
        for name, dims in zip(_LISTS, (self.squeezed, self.states, self.rooms), strict=True):
            if dims.data:
                printer.print_string(f" {name} ")
                dims.print_bare(printer)
        print_body(printer, self.body)

    @classmethod
    def parse(cls, parser: Parser) -> Self:
        name, arguments = parser.parse_symbol_name().data, parse_arguments(parser)
        inputs = outputs = ()
        if parser.parse_optional_keyword("names"):
            inputs = TextsAttr.parse_bare(parser)
            parser.parse_punctuation("->")
            outputs = TextsAttr.parse_bare(parser)
        weights = parser.parse_integer() if parser.parse_optional_keyword("weights") else 0
        lists = {x: DimsAttr.parse_bare(parser) for x in _LISTS if parser.parse_optional_keyword(x)}
        body = parser.parse_region(arguments)
        return cls.make(
            regions=[body],
            sym_name=name,
            input_names=inputs,
            output_names=outputs,
            weights=weights,
            **cast(Any, lists),
        )

    def verify_(self) -> None:
        arguments, end = self.body.block.args, f"{self.dialect_name()}.return"
        require((last := self.body.block.last_op) and last.name == end, f"must end with {end}")
        _verify_contents(self.body.block, self.dialect_name(), set())
        require(all(isinstance(x.type, TensorType) for x in arguments), "arguments are tensors")
        require(self.weights.data in range(len(arguments) + 1), "has more weights than arguments")
        require(len(self.input_names.data) in (0, len(arguments)), "name each argument, or none")
        require(len(self.output_names.data) in (0, self.results_named), "name each result, or none")
        if masks := self.squeezed.data:
            require(len(masks) == self.results_named, "squeezed needs a mask for each result")
            for mask, result in zip_longest(masks, self.returned):
                late = sym.variables(mask) - set(bare_symbols(arguments))
                known = not late or (result and late <= self._bound_with(shape_of(result)))
                require(known, "a mask in squeezed must be known as soon as its result's shape")
        count = len(self.states.data)
        require(count <= min(len(arguments), self.results_named), "has more states than it can")
        require(not (count and self.weights.data), "cannot take both weights and states")
        _verify_rooms(self.state_arguments, self.states.data, self.rooms.data)

    @property
    def results_named(self) -> int:
        return len(self.returned)


def _verify_rooms(values: Sequence[SSAValue], axes: Sequence[Dim], rooms: Sequence[Dim]) -> None:
    require(len(rooms) in (0, len(axes)), "needs a room for each state, or none")
    for x, axis, room in zip(values, axes, rooms or [0] * len(axes)):
        require(axis in range(NO_AXIS, len(shape_of(x))), f"a state has no axis {axis}")
        fits = room == 0 or (sym.name_of(room) and axis != NO_AXIS)
        require(fits, "a room is a name, and only a state that grows can have one")


def _verify_contents(block: Block, dialect: str, outer: set[SSAValue]) -> None:
    defined = outer.union(block.args)
    for op in block.ops:
        if op.dialect_name() != dialect or isinstance(op, Function):
            require(False, f"a {dialect}.func cannot contain {op.name}")
        if not defined.issuperset(op.operands):
            require(False, f"{op.name} uses a value before its definition")
        for region in op.regions:
            _verify_contents(region.block, dialect, defined)
        defined.update(op.results)


def is_dead(op: Operation) -> bool:
    return not any(result.first_use for result in op.results) and _is_pure(type(op))


@cache
def _is_pure(kind: type[Operation]) -> bool:
    return kind.has_trait(Pure)


def erase_unused(function: Operation) -> None:
    for op in reversed(within(function)):
        if is_dead(op) and op.parent is not None:
            op.parent.erase_op(op)


def yielded(block: Block) -> tuple[SSAValue, ...]:
    assert block.last_op is not None
    return tuple(block.last_op.operands)


def bare_symbols(values: Iterable[SSAValue]) -> list[str]:
    dims = (dim for x in values if isinstance(x.type, TensorType) for dim in shape_of(x))
    return [name for dim in dims if (name := sym.name_of(dim))]


def mentioned_symbols(op: Operation) -> frozenset[str]:
    """The dimensions in an operation's properties and result types."""
    dims: list[Dim] = []
    for attribute in (*op.properties.values(), *op.result_types):
        if isinstance(attribute, DimAttr):
            dims.append(attribute.data)
        elif isinstance(attribute, DimsAttr):
            dims += attribute.data
        elif isinstance(attribute, TensorType):
            dims += attribute.data.shape
    return sym.variables(*dims)


def all_symbols(outer: Operation) -> set[str]:
    """The dimensions anywhere in an operation or its regions, which a new name must differ from."""
    symbols: set[str] = set()
    for op in (outer, *within(outer)):
        symbols |= mentioned_symbols(op)
        symbols.update(name for region in op.regions for name in bare_symbols(region.block.args))
    return symbols


def bound_symbols(op: Operation) -> list[str]:
    """The dimensions that an operation defines, which later operations may use."""
    if isinstance(op, Let | MatchCast | Resizing):
        return [sym.name_of(symbol) or "" for symbol in op.symbols.data]
    if isinstance(op, LoopOp):
        return [*bare_symbols(op.results), *sym.variables(*op.rooms.data)]
    return bare_symbols(op.results) if isinstance(op, IfOp | CallOp) else []


def _verify_scope(block: Block, outer: set[str]) -> None:
    scope = outer | set(bare_symbols(block.args))
    unbound = set(sym.variables(*(dim for x in block.args for dim in shape_of(x))) - scope)
    for op in block.ops:
        own = sym.variables(op.index.data, *op.rooms.data) if isinstance(op, LoopOp) else ()
        for region in op.regions:
            _verify_scope(region.block, scope | set(own))
        if isinstance(op, Let | MatchCast) and (again := scope.intersection(bound_symbols(op))):
            require(False, f"the dimension {min(again)} is already bound")
        scope.update(bound_symbols(op))
        unbound |= mentioned_symbols(op) - scope - set(own)
    require(not unbound, f"nothing binds the dimension {min(unbound, default='')}")


@irdl_op_definition
class FuncOp(Function):
    name = "relax.func"

    def verify_(self) -> None:
        Function.verify_(self)
        _verify_scope(self.body.block, set(sym.variables(*self.rooms.data)))
        for before, after in zip(self.state_arguments[::-1], self.returned[::-1]):
            a, b = tensor_of(before), tensor_of(after)
            require((a.rank, a.dtype) == (b.rank, b.dtype), f"the state <{a}> cannot become <{b}>")


@irdl_op_definition
class ReturnOp(PlainOp):
    name = "relax.return"
    values = var_operand_def(TensorType)
    traits = traits_def(IsTerminator())


@irdl_op_definition
class CallOp(PlainOp):
    """Calls another `relax.func`. All such calls are inlined."""

    name = "relax.call"
    SYMBOL: ClassVar = "callee"
    callee = prop_def(StringAttr)
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)

    def verify_(self) -> None:
        callee = SymbolTable.lookup_symbol(self, self.callee.data)
        require(isinstance(callee, FuncOp), f"there is no relax.func @{self.callee.data}")
        assert isinstance(callee, FuncOp)
        callee.verify(verify_nested_ops=False)
        for mine, its in ((self.inputs, callee.body.block.args), (self.outputs, callee.returned)):
            kinds = [[(t.rank, t.dtype) for t in map(tensor_of, values)] for values in (mine, its)]
            require(kinds[0] == kinds[1], f"the tensors do not suit @{self.callee.data}")


@irdl_op_definition
class CallTirOp(PlainOp):
    """Calls a `tir.func` on the operands, followed by a fresh buffer for each result.

    `dims` gives the kernel's dimensions in alphabetical order. Without it they keep their names.
    With `optional_rounding`, a pass may have the kernel write float32 in place of float16.
    `optional_bytes` is that of the `relax.matmul` which the kernel computes.
    """

    name = "relax.call_tir"
    SYMBOL: ClassVar = "callee"
    callee = prop_def(StringAttr)
    dims = prop_def(DimsAttr, default_value=DimsAttr(()))
    optional_rounding = prop_def(DimAttr, default_value=DimAttr(0))
    optional_bytes = prop_def(DimAttr, default_value=DimAttr(0))
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        name = self.callee.data
        kernel = verify_kernel_call(self, name, self.dims.data, (*self.inputs, *self.outputs))
        written = tir.stmt.writes(kernel.body)
        require(written.isdisjoint(kernel.params[: len(self.inputs)]), f"@{name} writes an operand")


def _kernel_named(op: Operation, name: str) -> tir.FuncOp | None:
    """As xDSL's `lookup_symbol`, which takes several times as long."""
    module = op
    while not module.has_trait(SymbolTable) and (outer := module.parent_op()) is not None:
        module = outer
    func = module.regions[0].block.first_op if module.regions else None
    while func is not None:
        if isinstance(func, tir.FuncOp) and func.sym_name.data == name:
            return func
        func = func.next_op
    return None


def verify_kernel_call(
    op: Operation, callee: str, dims: tuple[Dim, ...], tensors: Iterable[SSAValue]
) -> tir.Kernel:
    func = _kernel_named(op, callee)
    require(func, f"there is no tir.func @{callee}")
    assert func is not None
    caller = func.parent.find_ancestor_op_in_block(op) if func.parent else None
    if caller and caller.is_before_in_block(func):  # Then `func` is not yet verified.
        func.verify()
    kernel = tir.read_kernel(func)
    require(len(dims) in (0, len(kernel.symbols)), f"@{callee} has the dimensions {kernel.symbols}")
    bound = dict(zip(kernel.symbols, dims, strict=False))
    wanted = [
        Tensor(tuple(sym.substitute(d, bound) for d in p.shape), p.dtype) for p in kernel.params
    ]
    found = list(map(tensor_of, tensors))
    if found != wanted:
        raise VerifyException(f"@{callee} takes {', '.join(f'<{tensor}>' for tensor in wanted)}")
    return kernel


@irdl_op_definition
class ViewOp(PlainOp):
    """The first elements of a tensor under another shape. It costs no kernel."""

    name = "relax.view"
    source = operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        verify_view(self.source, self.result)


@irdl_op_definition
class JoinOp(PlainOp):
    """One tensor from parts of its type, each of which has values at its own positions only.

    It costs no kernel: the kernels that make the parts all write to the result's memory.
    """

    name = "relax.join"
    parts = var_operand_def(TensorType)
    result = result_def(TensorType)
    traits = traits_def(Pure())

    def verify_(self) -> None:
        require(bool(self.parts), "needs a part")
        for x in self.parts:
            require(x.type == self.result.type, "needs parts of the result's type")
            made = isinstance(x.owner, CallTirOp | JoinOp) and x.owner.parent is self.parent
            require(made, "needs results of relax.call_tir or relax.join from its own block")
            joins = sum(isinstance(use.operation, JoinOp) for use in x.uses)
            require(joins == 1, "a part can be joined only once")


def join_of(part: SSAValue) -> JoinOp | None:
    return next((use.operation for use in part.uses if isinstance(use.operation, JoinOp)), None)


def verify_view(source: SSAValue, view: SSAValue) -> None:
    before, after = tensor_of(source), tensor_of(view)
    require(before.dtype == after.dtype, "a view cannot change the element type")
    require(not sym.nonnegative(after.size - before.size - 1), "the view is larger than its source")


def _verify_symbols(symbols: Iterable[Dim]) -> None:
    require(all(map(sym.name_of, symbols)), "only names can be bound")


class MatchCast(PlainOp, ABC):
    """Binds dimensions that only data can tell: one to each element of an int64 tensor."""

    source = operand_def(TensorType)
    symbols = prop_def(DimsAttr)

    def verify_(self) -> None:
        _verify_symbols(self.symbols.data)
        tensor = tensor_of(self.source)
        fits = tensor.dtype == "int64" and tensor.size == len(self.symbols.data)
        require(fits, "needs an int64 for each symbol")


class Let(PlainOp, ABC):
    """Gives names to expressions. All are evaluated first, so `a, b = b, a` swaps."""

    symbols = prop_def(DimsAttr)
    values = prop_def(DimsAttr)

    def verify_(self) -> None:
        _verify_symbols(self.symbols.data)
        require(len(self.symbols.data) == len(self.values.data), "needs a value for each symbol")


class Resizing(PlainOp, ABC):
    """Changes some memory, and binds dimensions to its new sizes."""

    symbols = prop_def(DimsAttr)


class Check(PlainOp, ABC):
    """Stops the run if `condition` is 0. The values go between the pieces of the message."""

    condition = prop_def(DimAttr)
    message = prop_def(TextsAttr)
    values = prop_def(DimsAttr, default_value=DimsAttr(()))

    def verify_(self) -> None:
        count = len(self.values.data)
        require(len(self.message.data) == count + 1, "needs one more piece of text than values")
        require(count <= 8, "a message can show at most 8 values")


DRAWN = Tensor((2,), "int64")
"""A draw is a count of the earlier draws, and a random seed that was chosen at the first."""


@irdl_op_definition
class DrawOp(PlainOp):
    """The one operation whose result changes from run to run. Random numbers are hashes of it."""

    name = "relax.draw"
    result = result_def(TensorType(DRAWN))

    @classmethod
    def of(cls) -> Self:
        return cls.make((), [TensorType(DRAWN)])


@irdl_op_definition
class MatchCastOp(MatchCast):
    name = "relax.match_cast"


@irdl_op_definition
class LetOp(Let):
    name = "relax.let"


@irdl_op_definition
class CheckOp(Check):
    name = "relax.check"


@irdl_op_definition
class YieldOp(PlainOp):
    """Ends a branch, or a turn of a loop, which goes on unless `condition` is 0."""

    name = "relax.yield"
    values = var_operand_def(TensorType)
    condition = prop_def(DimAttr, default_value=DimAttr(1))
    traits = traits_def(IsTerminator())


def _verify_alike(values: Iterable[SSAValue], wanted: Iterable[SSAValue]) -> None:
    """Shapes must be equal, except that a bare name in `wanted` matches any dimension."""
    found, expected = list(map(tensor_of, values)), list(map(tensor_of, wanted))
    require(len(found) == len(expected), f"expected {len(expected)} tensors, found {len(found)}")
    for a, b in zip(found, expected, strict=True):
        dims = zip(a.shape, b.shape, strict=False)
        fits = a.rank == b.rank and all(x == y or sym.name_of(y) for x, y in dims)
        require(fits and a.dtype == b.dtype, f"<{a}> does not fit <{b}>")


@irdl_op_definition
class IfOp(PlainOp):
    name = "relax.if"
    condition = prop_def(DimAttr)
    outputs = var_result_def(TensorType)
    then = region_def("single_block")
    otherwise = region_def("single_block")

    def verify_(self) -> None:
        for region in self.regions:
            require(not region.block.args, "a branch takes no arguments")
            require(isinstance(region.block.last_op, YieldOp), "must end with relax.yield")
            _verify_alike(yielded(region.block), self.outputs)


@irdl_op_definition
class LoopOp(PlainOp):
    """Runs while `index < limit` and the last turn's condition holds.

    The body takes the carried tensors, and yields their next values and then any others. The
    results are the final carried values, and each of the others stacked along a new first axis.
    """

    name = "relax.loop"
    index = prop_def(DimAttr)
    limit = prop_def(DimAttr)
    states = prop_def(DimsAttr, default_value=DimsAttr(()))
    rooms = prop_def(DimsAttr, default_value=DimsAttr(()))
    """These two are as for a function, with an entry for each carried tensor, or none."""
    inputs = var_operand_def(TensorType)
    outputs = var_result_def(TensorType)
    body = region_def("single_block")

    def verify_(self) -> None:
        _verify_symbols([self.index.data])
        block, carried = self.body.block, len(self.inputs)
        require(isinstance(block.last_op, YieldOp), "must end with relax.yield")
        require(all(isinstance(x.type, TensorType) for x in block.args), "arguments are tensors")
        require(len(yielded(block)) == len(self.outputs), "the body must yield each result")
        _verify_alike(self.inputs, block.args)
        require(len(self.states.data) in (0, carried), "needs an axis for each tensor, or none")
        _verify_rooms(block.args, self.states.data, self.rooms.data)
        _verify_alike(yielded(block)[:carried], block.args)
        _verify_alike(block.args, self.outputs[:carried])
        for one, stacked in zip(yielded(block)[carried:], self.outputs[carried:], strict=True):
            added = len(shape_of(stacked)) - len(shape_of(one))
            require(added == 1, "a stacked result has one more axis")
