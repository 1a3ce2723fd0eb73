"""Writes a lowered module's host functions out as the runtime's plain `Program`."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from itertools import takewhile
from typing import Literal, TypeAlias, cast

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue

from tilewright.backends.locals import plan_locals
from tilewright.backends.shared_memory import dynamic_bytes
from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir, vm
from tilewright.dialects.attributes import nodes_of
from tilewright.dialects.relax import Tensor, tensor_of
from tilewright.dialects.relax.constants import Weight
from tilewright.dialects.relax.structure import NO_AXIS, bound_symbols
from tilewright.dialects.symbolic import Dim
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.host.mapped_files import copy_and_release
from tilewright.runtime.host.memory import as_aligned
from tilewright.runtime.program import program as p

_Space: TypeAlias = Literal["input", "weight", "register"]


@lru_cache(maxsize=4096)
def plain_expr(e: Dim) -> p.Expr:
    if isinstance(e, int):
        return max(-(1 << 63), min(e, (1 << 63) - 1))

    def atom(a: sym.Atom) -> p.Expr:
        return a.name if a.kind == "var" else (cast(p.Operator, a.kind), *map(plain_expr, a.args))  # pyright: ignore[reportReturnType]

    def fold(operator: p.Operator, parts: Sequence[p.Expr]) -> p.Expr:
        return reduce(lambda a, b: (operator, a, b), parts)

    terms = sorted(e.terms.items(), reverse=True)
    return fold(
        "add",
        [
            fold("mul", [*map(atom, m), *([plain_expr(c)] if c != 1 or not m else [])])
            for m, c in terms
        ],
    )


def _exprs(dims: Sequence[Dim]) -> tuple[p.Expr, ...]:
    return tuple(map(plain_expr, dims))


@dataclass(frozen=True)
class Lowered:
    """A whole module as plain data, ready for a backend."""

    program: p.Program
    kernels: tuple[tir.Kernel, ...]
    handles: tuple[Weight, ...]
    """Each weight's handle in the IR, which has its name, its array and what it was made from.

    Until `place_weights` copies them, the arrays may be strided views of the ONNX model's memory.
    """


def place_weights(lowered: Lowered) -> tuple[Array, ...]:
    """Makes each weight contiguous and aligned, in memory that the ONNX model does not share.

    What a weight was copied from is freed at once, so that no model is ever in memory twice.
    """

    def place(handle: Weight) -> Array:
        array = cast(Array, handle.array)
        computed = handle.derivation and array.flags.c_contiguous and array.flags.writeable
        placed = as_aligned(array) if computed else copy_and_release(array)
        if handle.derivation:
            handle.move_to(placed)
        return placed

    return tuple(map(place, lowered.handles))


@dataclass
class _Callee:
    """A kernel that the program calls."""

    index: int
    kernel: tir.Kernel
    scratch: Dim
    written: set[int]
    """The positions of the parameters that it writes."""
    unread: set[int]
    """The parameters for which every call so far passes a tensor that nothing else uses."""

    def role(self, position: int) -> p.Role:
        if position not in self.written:
            return "read"
        return "workspace" if position in self.unread else "write"

    def entry(self, prefix: str) -> p.Kernel:
        return p.Kernel(
            self.kernel.name,
            f"{prefix}_kernel_{self.index}",
            tuple(self.role(n) for n in range(len(self.kernel.params))),
            tir.stmt.is_parallel(self.kernel.body),
            tuple(launch.lanes for launch in tir.stmt.launches(self.kernel)),
            tuple(map(dynamic_bytes, tir.stmt.launches(self.kernel))),
        )


def _reported(shape: Sequence[sym.Dim], squeezed: sym.Dim) -> tuple[p.Expr, ...]:
    """An `Output`'s shape. `squeezed` has a bit for each axis that is absent when it is 1."""
    reported = list(_exprs(shape))
    for axis, dim in enumerate(reported):
        if (bit := squeezed // (1 << axis) % 2) != 0:
            change = plain_expr(bit * (p.ABSENT - 1))
            reported[axis] = ("add", dim, ("mul", ("eq", dim, 1), change))
    return tuple(reported)


class _Writer:
    def __init__(self, module: ModuleOp) -> None:
        self.funcs = {op.sym_name.data: op for op in module.ops if isinstance(op, tir.FuncOp)}
        self.callees: dict[str, _Callee] = {}
        self.weights: dict[tuple[Weight, Tensor], tuple[int, p.WeightInfo, Weight]] = {}
        self.weight_names = tir.Names()
        self.errors: dict[tuple[str, ...], int] = {}
        self.views: dict[SSAValue, p.View] = {}
        self.registers: dict[SSAValue, str] = {}
        slots = (op.options["slot"] for op in module.walk() if isinstance(op, vm.AllocStorageOp))
        self.storages: int = max(slots, default=-1) + 1
        self.output_names: Sequence[str] = ()
        self.squeezed: dict[int, sym.Dim] = {}
        self.written_inputs: set[int | str] = set()
        self.draw_slot: int | None = None
        self.first_state = 0

    def error(self, *pieces: str) -> int:
        return self.errors.setdefault(pieces, len(self.errors))

    def register(self, value: SSAValue) -> str:
        return self.registers.setdefault(value, f"%{len(self.registers)}")

    def new_slot(self) -> int:
        self.storages += 1
        return self.storages - 1

    def place(self, value: SSAValue, space: _Space, base: int | str, offset: p.Expr = 0) -> None:
        tensor = tensor_of(value)
        self.views[value] = p.View(space, base, offset, tensor.dtype, _exprs(tensor.shape))

    def weight(self, op: vm.ConstantOp) -> int:
        handle, tensor = op.value.data, tensor_of(op.result)
        if (key := (handle, tensor)) not in self.weights:
            if (array := op.array) is None:
                raise Error(
                    f"the module names the weight {handle.name!r} but does not have its values"
                )
            name = self.weight_names.fresh(handle.name or "constant", ".")
            info = p.WeightInfo(name, tensor.dtype, array.shape, handle.derivation)
            filled = replace(handle, array=array) if handle.array is None else handle
            self.weights[key] = len(self.weights), info, filled
        return self.weights[key][0]

    def callee(self, name: str) -> _Callee:
        if name not in self.callees:
            kernel = tir.read_kernel(self.funcs[name])
            if kernel.blocks:
                raise Error(f"@{name} still has blocks; run tir-schedule-cpu or tir-lower-blocks")
            scratch = 0 if tir.stmt.launches(kernel) else plan_locals(kernel).scratch_bytes
            positions, writes = range(len(kernel.params)), tir.stmt.writes(kernel.body)
            written = {n for n in positions if kernel.params[n] in writes}
            self.callees[name] = _Callee(len(self.callees), kernel, scratch, written, {*positions})
        return self.callees[name]

    def call(self, op: vm.CallOp) -> p.Call:
        callee, views = self.callee(op.callee.data), tuple(self.views[x] for x in op.tensors)
        callee.unread &= {
            n
            for n, x in enumerate(op.tensors)
            if isinstance(x.owner, vm.ViewStorageOp) and x.has_one_use()
        }
        self.written_inputs |= {views[n].base for n in callee.written if views[n].space == "input"}
        kernel = callee.kernel
        dims = op.dims.data or [sym.var(symbol) for symbol in kernel.symbols]
        bound = dict(zip(kernel.symbols, dims, strict=True))
        scratch = plain_expr(sym.substitute(callee.scratch, bound))
        grids = [sym.substitute(blocks, bound) for blocks in tir.stmt.grids(kernel)]
        return p.Call(callee.index, views, _exprs(dims), scratch, nodes_of(op), _exprs(grids))

    def assign(self, symbols: Sequence[str], values: Sequence[Dim]) -> list[p.Instruction]:
        """Assigns all at once: `a, b = b, a` goes through spare registers."""
        if not any(name in sym.variables(*values[n + 1 :]) for n, name in enumerate(symbols)):
            return [
                p.Assign(name, plain_expr(value))
                for name, value in zip(symbols, values, strict=True)
            ]
        spares = [f"%next{n}" for n in range(len(symbols))]
        return [*self.assign(spares, values), *map(p.Assign, symbols, spares)]

    def operation(self, op: Operation) -> list[p.Instruction]:
        node = "".join(f"{name}: " for name in nodes_of(op)[-1:])
        match op:
            case vm.ConstantOp():
                self.place(op.result, "weight", self.weight(op))
            case vm.ViewStorageOp():
                offset = plain_expr(op.offset.data)
                self.place(op.result, "register", self.register(op.storage), offset)
            case vm.ReshapeTensorOp():
                source = self.views[op.source]
                self.place(op.result, source.space, source.base, source.offset)
            case vm.AllocStorageOp():
                error = self.error(
                    f"{node}cannot allocate ", " bytes; check the sizes that the inputs ask for"
                )
                register, size = self.register(op.result), plain_expr(op.size.data)
                keep, zeroed = bool(op.keep.data), bool(op.zeroed.data)
                return [p.Reserve(register, op.options["slot"], size, keep, error, zeroed)]
            case vm.AllocOutputOp():
                tensor, index = tensor_of(op.result), op.options["index"]
                self.place(op.result, "register", register := self.register(op.result))
                error = self.error(
                    f"{node}there is no room for the ",
                    f" bytes of output {self.output_names[index]!r}",
                )
                shape = _reported(tensor.shape, self.squeezed.get(index, 0))
                size = plain_expr(tensor.nbytes)
                return [p.Output(register, index, shape, size, self.new_slot(), error)]
            case vm.NextStateOp():
                tensor, index = tensor_of(op.result), op.options["index"]
                self.place(op.result, "register", register := self.register(op.result))
                error = self.error("cannot allocate ", " bytes for a state; use smaller inputs")
                size = plain_expr(tensor.nbytes)
                return [p.NextState(register, index, _exprs(tensor.shape), size, error)]
            case vm.KeepStateOp():
                return [p.KeepState(op.options["index"], _exprs(op.shape.data))]
            case vm.MakeRoomOp():
                start, end = _exprs([op.start.data, op.end.data])
                error = self.error(
                    f"{node}there is no memory for a state of ", " positions; cut it back"
                )
                return [p.MakeRoom(op.options["index"], start, end, error)]
            case vm.ViewStateOp():
                self.place(op.result, "input", self.first_state + op.options["index"])
            case vm.CheckOp():
                error = self.error(*op.message.data)
                return [p.Check(plain_expr(op.condition.data), error, _exprs(op.values.data))]
            case vm.LetOp():
                return self.assign(bound_symbols(op), op.values.data)
            case vm.MatchCastOp():
                source = self.views[op.source]
                return [p.ReadElement(name, source, n) for n, name in enumerate(bound_symbols(op))]
            case vm.CopyOp():
                size = plain_expr(tensor_of(op.source).nbytes)
                return [p.Copy(self.views[op.target], self.views[op.source], size)]
            case vm.DrawOp():
                if self.draw_slot is None:
                    self.draw_slot = self.new_slot()
                error = self.error(f"{node}cannot allocate ", " bytes to count random draws")
                return [p.Draw(self.views[op.target], self.draw_slot, error)]
            case vm.CallOp():
                return [self.call(op)]
            case vm.IfOp():
                then, otherwise = self.block(op.then.block), self.block(op.otherwise.block)
                return [p.If(plain_expr(op.condition.data), then, otherwise)]
            case vm.WhileOp():
                return [p.While(plain_expr(op.condition.data), self.block(op.body.block))]
            case vm.ReturnOp():
                pass
            case _:
                raise Error(f"{op.name} cannot be compiled; run vm-lower and vm-plan-memory first")
        return []

    def block(self, block: Block) -> tuple[p.Instruction, ...]:
        return tuple(instruction for op in block.ops for instruction in self.operation(op))

    def bind_inputs(self, names: Sequence[str], tensors: Sequence[Tensor]) -> list[p.Instruction]:
        """Reads each open dimension from the first axis that has it, and checks all other axes."""
        reads: list[p.Instruction] = []
        checks: list[p.Instruction] = []
        first: dict[str, str] = {}
        for index, (name, tensor) in enumerate(zip(names, tensors, strict=True)):
            for axis, dim in enumerate(tensor.shape):
                where, symbol = f"axis {axis} of input {name!r}", sym.name_of(dim)
                if symbol and symbol not in first:
                    first[symbol] = where
                    reads.append(p.ReadDim(symbol, index, axis))
                    continue
                message = (f"{where} is ", ", but must be ", "")
                if symbol:
                    remedy = "make them agree, or compile with None for one of them in input_shapes"
                    message = (
                        f"{where} is ",
                        f", but {first[symbol]} is ",
                        f", and both are the dimension {symbol!r}; {remedy}",
                    )
                found = sym.var("%found")
                checks += [
                    p.ReadDim("%found", index, axis),
                    p.Check(
                        ("eq", "%found", plain_expr(dim)),
                        self.error(*message),
                        _exprs([found, dim]),
                    ),
                ]
        return reads + checks

    def function(self, op: vm.FuncOp, symbol: str) -> p.Function:
        arguments = op.body.block.args
        names = op.input_names.data or [f"input{n}" for n in range(len(arguments))]
        self.squeezed = dict(enumerate(op.squeezed.data))
        self.output_names = op.output_names.data or [f"output{n}" for n in range(op.results_named)]
        for index, argument in enumerate(arguments):
            self.place(argument, "input", index)
        self.written_inputs = set()
        self.first_state = count = len(arguments) - len(op.states.data)
        body = self.block(op.body.block)
        head = tuple(takewhile(lambda x: isinstance(x, p.Assign | p.Check | p.Output), body))
        inputs, outputs = list(map(tensor_of, arguments)), map(tensor_of, op.returned)
        moving = {x.index for x in p.walk(body) if isinstance(x, p.NextState)}
        states = (
            p.StateInfo(
                names[count + n],
                inputs[count + n].dtype,
                _exprs(inputs[count + n].shape),
                None if axis == NO_AXIS else sym.constant_term(axis),
                self.output_names[len(op.returned) + n],
                n not in moving,
                sym.name_of(room) or "",
            )
            for n, (axis, room) in enumerate(zip(op.states.data, op.state_rooms, strict=True))
        )
        return p.Function(
            op.sym_name.data,
            symbol,
            tuple(
                p.TensorInfo(n, t.dtype, _exprs(t.shape), i in self.written_inputs)
                for i, (n, t) in enumerate(zip(names, inputs[:count]))
            ),
            tuple(
                p.TensorInfo(n, t.dtype, _exprs(t.shape))
                for n, t in zip(self.output_names, outputs)
            ),
            (*self.bind_inputs(names, inputs), *head),
            body[len(head) :],
            tuple(states),
        )


def write_program(module: ModuleOp, prefix: str = "tw") -> Lowered:
    """`prefix` starts each symbol, and must differ between the programs of one library."""
    writer = _Writer(module)
    entries = [op for op in module.ops if isinstance(op, vm.FuncOp)]
    if not entries:
        raise Error("the module has no function to compile; a pipeline must run vm-lower")
    functions = tuple(writer.function(op, f"{prefix}_entry_{n}") for n, op in enumerate(entries))
    kernels = tuple(callee.kernel for callee in writer.callees.values())
    table = tuple(callee.entry(prefix) for callee in writer.callees.values())
    infos = tuple(info for _, info, _ in writer.weights.values())
    program = p.Program(functions, table, infos, tuple(writer.errors), writer.storages)
    return Lowered(program, kernels, tuple(handle for _, _, handle in writer.weights.values()))
