"""The host program as native code, which follows the interface in `runtime/native/abi.h`.

Consecutive kernel calls become one constant table, which the thread pool runs in a single launch.
At run time the code computes only the "frame": the few distinct base addresses and dimensions that
the table's arguments refer to.
"""

from collections.abc import Mapping, Sequence
from ctypes import c_void_p, sizeof
from typing import Any

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Builder, Function, Module
from tilewright.backends.llvm.types import Type, Value
from tilewright.errors import Error
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as p

# Generated code addresses tensors and storages in words of 8 bytes.
_TENSOR_WORDS, _STORAGE_WORDS = sizeof(abi.Tensor) // 8, sizeof(abi.Storage) // 8
_DATA, _SHAPE, _CAPACITY = (
    field.offset // 8 for field in (abi.Tensor.data, abi.Tensor.shape, abi.Tensor.capacity)
)
_HELD_WORDS = sizeof(abi.Held) // 8
# Host code is not optimized. It takes a tiny share of a run, and LLVM's time to optimize it would
# grow with the square of its length.
_ATTRIBUTES = 'nounwind noinline optnone "no-builtins"'
_CLOCK_MONOTONIC_COARSE = 6
# A loop calls `should_stop` only every 2²⁶ ns (67 ms), since Python takes the GIL to answer.
_TICK_BITS = 26


def field_types(structure: Any) -> dict[str, Type]:
    """For one of `abi`'s structures whose fields are all words."""
    return {x[0]: t.POINTER if x[1] is c_void_p else t.I64 for x in structure._fields_}


def _operator(module: Module, operator: p.Operator) -> Value:
    """A function for an operator on sizes. A call of it is quicker to compile than its body."""
    if (name := f"tw_{operator}") not in module.definitions:
        function = Function(module, name, t.I64)
        x, y = (function.param(t.I64, hint) for hint in "xy")
        b = Builder(function, function.block("entry"))
        if operator == "floordiv":
            result = b.floor_divide(x, b.intrinsic("smax", y, t.int64(1)))
        elif operator == "mul":  # Sizes saturate, so that an overflow cannot pass for a small size.
            result = b.intrinsic("smul.fix.sat", x, y, t.int32(0))
        else:
            result = b.intrinsic("sadd.sat" if operator == "add" else f"s{operator}", x, y)
        b.effect(f"ret {result.typed}")
        function.finish("nounwind", linkage="internal")
    return Value(t.POINTER, f"@{name}")


def _for_shapes(prologue: Sequence[p.Instruction]) -> list[p.Instruction]:
    """A prologue without the assignments that only the body needs, such as offsets in the arena."""
    kept, needed = list[p.Instruction](), set[str]()
    for x in reversed(prologue):
        match x:
            case p.Assign() if x.register not in needed:
                continue
            case p.Assign():
                needed |= p.registers_in(x.value)
            case p.Check():
                needed |= p.registers_in(x.condition, *x.values)
            case p.Output():
                needed |= p.registers_in(*x.shape)
            case _:
                pass
        kept.append(x)
    return kept[::-1]


class Emitter:
    """For the CPU. `gpu_host.py` overrides the methods that touch memory or kernels."""

    call_fields = field_types(abi.Call)

    def __init__(
        self, function: Function, program: p.Program, source: p.Function, shapes_only: bool
    ) -> None:
        self.function, self.program, self.shapes_only = function, program, shapes_only
        self.source = source
        self.context, self.inputs, self.outputs = (
            function.param(t.POINTER, name) for name in ("context", "inputs", "outputs")
        )
        self.entry = Builder(function, function.block("entry"))
        self.start = function.block("start")
        self.b = Builder(function, self.start)
        self.registers: dict[str, Value] = {}
        self.computed: dict[p.Expr, Value] = {}
        self.passed: set[Value] = set()
        self.pending: list[p.Call] = []
        self.clock: Value | None = None
        if source.states:
            self.state = self.word(
                self.inputs, len(source.inputs) * _TENSOR_WORDS + _DATA, t.POINTER
            )
            self.now, self.next, self.blocks = (
                self.b.load(t.POINTER, self.state_field(x)) for x in ("now", "next", "blocks")
            )

    def field(self, name: str, index: int = 0) -> Value:
        offset = getattr(abi.Context, name).offset + 8 * index
        return self.b.element_pointer(self.context, offset, t.I8)

    def pointer_field(self, name: str) -> Value:
        return self.b.load(t.POINTER, self.field(name))

    def state_field(self, name: str) -> Value:
        return self.b.element_pointer(self.state, getattr(abi.State, name).offset // 8)

    def held_field(self, table: Value, index: int, name: str) -> Value:
        word = index * _HELD_WORDS + getattr(abi.Held, name).offset // 8
        return self.b.element_pointer(table, word)

    def argument(self, index: int, name: str, kind: Type = t.I64) -> Value:
        """The `data` or the `shape` of an input, or of one of the states that follow them."""
        if index >= (count := len(self.source.inputs)):
            return self.b.load(kind, self.held_field(self.now, index - count, name))
        word = index * _TENSOR_WORDS + getattr(abi.Tensor, name).offset // 8
        return self.word(self.inputs, word, kind)

    def word(self, base: Value, index: int, kind: Type = t.I64) -> Value:
        return self.b.load(kind, self.b.element_pointer(base, index))

    def register(self, name: str) -> Value:
        if name not in self.registers:
            self.registers[name] = self.entry.result(t.POINTER, "alloca i64")
            self.entry.store(t.int64(0), self.registers[name])
        return self.registers[name]

    def assign(self, name: str, value: Value) -> None:
        if name in self.registers:
            self.computed.clear()
        self.b.store(value, self.register(name))
        self.computed[name] = value

    def expr(self, e: p.Expr) -> Value:
        if isinstance(e, int):
            return t.int64(e)
        if e not in self.computed:
            self.computed[e] = (
                self.b.load(t.I64, self.register(e))
                if isinstance(e, str)
                else self.operate(e[0], self.expr(e[1]), self.expr(e[2]))
            )
        return self.computed[e]

    def operate(self, operator: p.Operator, x: Value, y: Value) -> Value:
        b = self.b
        if operator == "eq":
            return b.cast("zext", b.compare("icmp eq", x, y), t.I64)
        if operator == "floordiv" and y.name.isdecimal() and int(y.name).bit_count() == 1:
            return b.binary("ashr", x, t.int64(int(y.name).bit_length() - 1))
        return b.call(_operator(b.module, operator), t.I64, x, y)

    def base(self, view: p.View) -> Value:
        if isinstance(view.base, str):
            return self.expr(view.base)
        if view.space == "input":
            return self.argument(view.base, "data")
        return self.word(self.pointer_field("weights"), view.base)

    def pointer(self, view: p.View) -> Value:
        address = self.b.binary("add", self.base(view), self.expr(view.offset))
        return self.b.cast("inttoptr", address, t.POINTER)

    def fail_if(self, condition: Value, error: int, values: Sequence[p.Expr]) -> None:
        numbers = list(map(self.expr, values))
        with self.b.leaving_if(condition, abi.FAILED):
            self.b.store(t.int64(error), self.field("error"))
            for position, number in enumerate(numbers):
                self.b.store(number, self.field("error_values", position))

    def check(self, x: p.Check) -> None:
        """Layers repeat their checks, and what has passed once need not be tested again."""
        if (condition := self.expr(x.condition)) not in self.passed:
            self.fail_if(self.is_zero(condition), x.error, x.values)
            self.passed.add(condition)

    def is_zero(self, value: Value) -> Value:
        return self.b.compare("icmp eq", value, t.zeros(value.type))

    def is_set(self, value: Value) -> Value:
        return self.b.compare("icmp ne", value, t.zeros(value.type))

    def storage(self, slot: int) -> Value:
        return self.b.element_pointer(self.pointer_field("storages"), slot * _STORAGE_WORDS)

    def reserve(self, slot: int, size: Value, keep: bool, zeroed: bool = False) -> Value:
        if zeroed:
            raise Error(
                "only a GPU has counters; make the buffer global, and have the kernel clear it"
            )
        b, storage = self.b, self.storage(slot)
        data = b.call(self.pointer_field("reserve"), t.POINTER, storage, size, t.int64(int(keep)))
        return b.cast("ptrtoint", data, t.I64)

    def output(self, x: p.Output) -> None:
        b, first = self.b, x.index * _TENSOR_WORDS
        shape = self.word(self.outputs, first + _SHAPE, t.POINTER)
        for axis, dim in enumerate(x.shape):
            b.store(self.expr(dim), b.element_pointer(shape, axis))
        if self.shapes_only:
            return
        size, given = self.expr(x.size), self.word(self.outputs, first + _DATA)
        with b.if_then(self.is_zero(given), rare=True):
            data = self.reserve(x.slot, size, keep=False)
            b.store(data, b.element_pointer(self.outputs, first + _DATA))
        data, capacity = (self.word(self.outputs, first + n) for n in (_DATA, _CAPACITY))
        small = b.binary("and", self.is_set(given), b.compare("icmp slt", capacity, size))
        self.fail_if(b.binary("or", self.is_zero(data), small), x.error, [x.size])
        self.assign(x.register, data)

    def set_next(self, index: int, data: Value, dims: Sequence[p.Expr]) -> None:
        b = self.b
        b.store(data, self.held_field(self.next, index, "data"))
        shape = b.load(t.POINTER, self.held_field(self.next, index, "shape"))
        for axis, dim in enumerate(dims):
            b.store(self.expr(dim), b.element_pointer(shape, axis))

    def wait(self) -> None:
        """Lets all kernels finish. On the CPU they have, when their launch returns."""

    def ask_for_room(
        self, needed: Value, index: int, kept: Value, size: p.Expr, error: int
    ) -> None:
        b, request = self.b, {"index": t.int64(index), "kept": kept, "size": self.expr(size)}
        with b.if_then(needed, rare=True):
            self.wait()
            for name, value in (request | {"granted": t.int64(0)}).items():
                b.store(value, self.state_field(name))
            b.call(b.load(t.POINTER, self.state_field("make_room")), t.VOID, self.state)
            self.fail_if(self.is_zero(b.load(t.I64, self.state_field("granted"))), error, [size])

    def next_state(self, x: p.NextState) -> None:
        b, first = self.b, 2 * x.index * _STORAGE_WORDS
        data, capacity = (field.offset // 8 for field in (abi.Storage.data, abi.Storage.capacity))
        present = b.load(t.I64, self.held_field(self.now, x.index, "data"))
        in_first = b.compare("icmp eq", self.word(self.blocks, first + data), present)
        blocks = (b.element_pointer(self.blocks, first + n * _STORAGE_WORDS) for n in (1, 0))
        spare = b.select(in_first, *blocks)
        small = b.compare("icmp ult", self.word(spare, capacity), self.expr(x.size))
        needed = b.binary("or", small, self.is_zero(self.word(spare, data)))
        self.ask_for_room(needed, x.index, t.int64(0), x.size, x.error)
        self.assign(x.register, address := self.word(spare, data))
        self.set_next(x.index, address, x.shape)

    def make_room(self, x: p.MakeRoom) -> None:
        b, info, kept = self.b, self.source.states[x.index], self.expr(x.kept)
        room = self.held_field(self.now, x.index, "room")
        shape = b.load(t.POINTER, self.held_field(self.now, x.index, "shape"))
        full = b.compare("icmp sgt", self.expr(x.length), b.load(t.I64, room))
        overwrites = b.compare("icmp slt", kept, self.word(shape, info.axis or 0))
        self.ask_for_room(b.binary("or", full, overwrites), x.index, kept, x.length, x.error)
        self.assign(info.room, b.load(t.I64, room))

    def element(self, x: p.ReadElement) -> Value:
        return self.word(self.pointer(x.tensor), x.index)

    def copy(self, x: p.Copy) -> None:
        operands = self.pointer(x.target), self.pointer(x.source), self.expr(x.size)
        self.b.call("memmove", t.POINTER, *operands)

    def draw(self, x: p.Draw) -> None:
        """Gives a random operator two words: the number of earlier draws, and new random bits."""
        b, size = self.b, t.int64(p.DRAW_BYTES)
        data = x.slot * _STORAGE_WORDS + abi.Storage.data.offset // 8
        first = self.is_zero(self.word(self.pointer_field("storages"), data))
        address = self.reserve(x.slot, size, keep=True)
        self.fail_if(self.is_zero(address), x.error, [p.DRAW_BYTES])
        state = b.cast("inttoptr", address, t.POINTER)
        bits = b.element_pointer(state, 1)
        with b.if_then(first, rare=True):
            b.store(t.int64(0), state)
            b.store(address, bits)  # This stays if the system has no random bits to give.
        # New bits at every draw, or a forked child would repeat its parent's numbers.
        b.call("getentropy", t.I32, bits, t.int64(8))
        b.call("memmove", t.POINTER, self.pointer(x.target), state, size)
        b.store(b.binary("add", self.word(state, 0), t.int64(1)), state)

    def stop_if_asked(self) -> None:
        b = self.b
        if self.clock is None:
            self.clock = self.entry.stack_array(t.I64, 3, "clock")  # A timespec, and the last tick.
            self.entry.store(t.int64(-1), self.entry.element_pointer(self.clock, 2))
        error = b.load(t.I64, self.field("error"))
        with b.if_then(b.compare("icmp eq", error, t.int64(abi.STOPPABLE))):
            b.call("clock_gettime", t.I32, t.int32(_CLOCK_MONOTONIC_COARSE), self.clock)
            seconds, nanoseconds, last = (self.word(self.clock, index) for index in range(3))
            now = b.binary("add", b.binary("mul", seconds, t.int64(10**9)), nanoseconds)
            tick = b.binary("lshr", now, t.int64(_TICK_BITS))
            b.store(tick, b.element_pointer(self.clock, 2))
            # The first iteration does not ask: `last` is -1, the largest unsigned number.
            with b.if_then(b.compare("icmp ugt", tick, last), rare=True):
                answer = b.call(self.pointer_field("should_stop"), t.I32)
                with b.leaving_if(self.is_set(answer), abi.STOPPED):
                    pass

    def table(self, kind: str, items: Sequence[str]) -> Value:
        module, text = self.b.module, ", ".join(f"{kind} {item}" for item in items)
        name = f"table.{len(module.definitions)}"
        return module.constant(name, f"[{len(items)} x {kind}] [{text}]")

    def sizes(self, call: p.Call) -> Sequence[p.Expr]:
        """The `Arg`s that follow a call's tensors."""
        return call.dims

    def describe(self, call: p.Call) -> Mapping[str, object]:
        """The fields of a `Call` structure that name the kernel."""
        kernel = self.program.kernels[call.kernel]
        function = self.b.module.declare(kernel.symbol, t.VOID, ())
        return {"kernel": function.name, "parallel": int(kernel.parallel)}

    def record(self, call: p.Call, arguments: Value, start: int) -> str:
        """A `Call` structure, whose `Arg`s begin at word `start` of a table."""
        fields = {
            "args": f"getelementptr (i64, {arguments.typed}, i64 {start})",
            "count": len(call.tensors) + len(call.dims),
            **self.describe(call),
        }
        return "{" + ", ".join(f"{kind} {fields[x]}" for x, kind in self.call_fields.items()) + "}"

    def launch(self) -> None:
        """Emits one launch for all the calls that have been collected since the last."""
        calls, self.pending, b = self.pending, [], self.b
        if not calls:
            return
        frame: dict[object, tuple[int, Value]] = {}
        words: list[int] = []
        starts: list[int] = []
        for call in calls:
            starts.append(len(words))
            for view in call.tensors:
                moving, fixed = (
                    (0, view.offset) if isinstance(view.offset, int) else (view.offset, 0)
                )
                if view.space == "weight" and isinstance(view.base, int) and moving == 0:
                    words += [~view.base, fixed]
                    continue
                if (key := (view.space, view.base, moving)) not in frame:
                    frame[key] = len(frame), b.binary("add", self.base(view), self.expr(moving))
                words += [frame[key][0], fixed]
            for dim in self.sizes(call):
                words += [frame.setdefault(dim, (len(frame), self.expr(dim)))[0], 0]
        array = self.entry.stack_array(t.I64, max(len(frame), 1), "frame")
        for slot, value in frame.values():
            b.store(value, b.element_pointer(array, slot))
        arguments = self.table(t.I64, list(map(str, words)))
        records = [self.record(call, arguments, start) for call, start in zip(calls, starts)]
        table = self.table("{" + ", ".join(self.call_fields.values()) + "}", records)
        self.submit(calls, table, array)

    def submit(self, calls: Sequence[p.Call], table: Value, frame: Value) -> None:
        b, scratch = self.b, t.int64(0)
        for size in dict.fromkeys(call.scratch for call in calls if call.scratch != 0):
            scratch = self.operate("max", scratch, self.expr(size))
        operands = self.context, table, t.int64(len(calls)), frame, scratch
        status = b.call(self.pointer_field("launch"), t.I32, *operands)
        with b.leaving_if(b.compare("icmp ne", status, t.int32(abi.OK)), abi.NO_SCRATCH):
            pass

    def branch(self, x: p.If) -> None:
        b, condition = self.b, self.is_set(self.expr(x.condition))
        then, otherwise, after = map(self.function.block, ("then", "else", "joined"))
        b.branch(condition, then, otherwise)
        for b.block, body in ((then, x.then), (otherwise, x.otherwise)):
            self.block(body)
            b.jump(after)
        b.block = after

    def loop(self, x: p.While) -> None:
        b, (test, body, after) = self.b, map(self.function.block, ("while", "turn", "done"))
        b.jump(test)
        b.block = test
        self.computed.clear()
        b.branch(self.is_set(self.expr(x.condition)), body, after)
        b.block = body
        self.stop_if_asked()
        self.block(x.body)
        b.jump(test)
        b.block = after

    def instruction(self, x: p.Instruction) -> None:
        match x:
            case p.Call():
                self.pending.append(x)
            case p.Assign():
                self.assign(x.register, self.expr(x.value))
            case p.ReadDim():
                shape = self.argument(x.input, "shape", t.POINTER)
                self.assign(x.register, self.word(shape, x.axis))
            case p.ReadElement():
                self.assign(x.register, self.element(x))
            case p.Check():
                self.check(x)
            case p.Reserve():
                data = self.reserve(x.slot, self.expr(x.size), x.keep, x.zeroed)
                self.fail_if(self.is_zero(data), x.error, [x.size])
                self.assign(x.register, data)
            case p.Output():
                self.output(x)
            case p.NextState():
                self.next_state(x)
            case p.KeepState():
                data = self.argument(len(self.source.inputs) + x.index, "data")
                self.set_next(x.index, data, x.shape)
            case p.MakeRoom():
                self.make_room(x)
            case p.Copy():
                self.copy(x)
            case p.Draw():
                self.draw(x)
            case p.If():
                self.branch(x)
            case p.While():
                self.loop(x)

    def block(self, instructions: Sequence[p.Instruction]) -> None:
        self.computed.clear()
        self.passed.clear()
        for x in instructions:
            if not isinstance(x, p.Call):
                self.launch()
            self.instruction(x)
        self.launch()
        self.computed.clear()
        self.passed.clear()

    def finish(self, instructions: Sequence[p.Instruction]) -> None:
        self.block(instructions)
        self.b.effect(f"ret i32 {abi.OK}")
        self.entry.jump(self.start)
        self.function.finish(_ATTRIBUTES)


def emit_entry(
    module: Module, program: p.Program, function: p.Function, kind: type[Emitter] = Emitter
) -> None:
    emitter = kind(Function(module, function.symbol, t.I32), program, function, shapes_only=False)
    emitter.finish((*function.prologue, *function.body))


def emit_shapes(module: Module, program: p.Program, function: p.Function) -> None:
    code = Function(module, function.shapes_symbol, t.I32)
    emitter = Emitter(code, program, function, shapes_only=True)
    emitter.finish(_for_shapes(function.prologue))


def emit_host(module: Module, program: p.Program) -> None:
    for function in program.functions:
        emit_entry(module, program, function)
        emit_shapes(module, program, function)
