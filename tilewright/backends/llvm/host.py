"""The host program as native code, which follows the interface in `runtime/native/abi.h`.

Consecutive kernel calls become one constant table, which the thread pool runs in a single launch.
At run time the code computes only the "frame": the few distinct base addresses and dimensions that
the table's arguments refer to.
"""

from collections.abc import Sequence
from ctypes import sizeof

from llvmlite import ir

from tilewright.backends.llvm import types as t
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as p

_ENTRY_TYPE = t.function_type(abi.Entry)
_CALL_TYPE = ir.LiteralStructType([t.from_ctypes(field[1]) for field in abi.Call._fields_])
# Generated code addresses tensors and storages in words of 8 bytes.
_TENSOR_WORDS, _STORAGE_WORDS = sizeof(abi.Tensor) // 8, sizeof(abi.Storage) // 8
_DATA, _SHAPE, _CAPACITY = (
    field.offset // 8 for field in (abi.Tensor.data, abi.Tensor.shape, abi.Tensor.capacity)
)
_LARGEST = (1 << 63) - 1
# An entry of more instructions than this is not optimized. LLVM's time grows with the square of a
# function's length, and host code gains little from it.
_LONGEST_OPTIMIZED = 4000
_CLOCK_MONOTONIC_COARSE = 6
# A loop calls `should_stop` only every 2²⁶ ns (67 ms), since Python takes the GIL to answer.
_TICK_BITS = 26


class _Emitter:
    def __init__(
        self,
        function: ir.Function,
        program: p.Program,
        kernels: Sequence[ir.Function],
        shapes_only: bool,
    ) -> None:
        self.program, self.kernels, self.shapes_only = program, kernels, shapes_only
        self.context, self.inputs, self.outputs = function.args
        self.entry = t.builder_at(function.append_basic_block("entry"))
        self.start = function.append_basic_block("start")
        self.b = t.builder_at(self.start)
        self.fields: dict[int, ir.Value] = {}
        self.registers: dict[str, ir.Value] = {}
        self.computed: dict[p.Expr, ir.Value] = {}
        self.pending: list[p.Call] = []
        self.clock: ir.Value | None = None

    def field(self, name: str, index: int = 0) -> ir.Value:
        offset = getattr(abi.Context, name).offset + 8 * index
        if offset not in self.fields:
            self.fields[offset] = t.element_pointer(self.entry, self.context, offset, t.I8)
        return self.fields[offset]

    def callback(self, name: str, prototype: object) -> ir.Value:
        """One of the context's function pointers."""
        return self.b.load(self.field(name), typ=t.function_type(prototype).as_pointer())

    def word(self, base: ir.Value, index: int, kind: ir.Type = t.I64) -> ir.Value:
        return self.b.load(t.element_pointer(self.b, base, index), typ=kind)

    def register(self, name: str) -> ir.Value:
        if name not in self.registers:
            self.registers[name] = self.entry.alloca(t.I64)
            self.entry.store(t.int64(0), self.registers[name])
        return self.registers[name]

    def assign(self, name: str, value: ir.Value) -> None:
        if name in self.registers:
            self.computed.clear()
        self.b.store(value, self.register(name))
        self.computed[name] = value

    def expr(self, e: p.Expr) -> ir.Value:
        if isinstance(e, int):
            return t.int64(e)
        if e not in self.computed:
            self.computed[e] = (
                self.b.load(self.register(e))
                if isinstance(e, str)
                else self.operate(e[0], self.expr(e[1]), self.expr(e[2]))
            )
        return self.computed[e]

    def operate(self, operator: p.Operator, x: ir.Value, y: ir.Value) -> ir.Value:
        b = self.b
        if operator == "floordiv":
            return t.floor_divide(b, x, t.intrinsic(b, "smax", y, t.int64(1)))
        if operator == "eq":
            return b.zext(b.icmp_signed("==", x, y), t.I64)
        if operator == "mul":  # Sizes saturate, so that an overflow cannot pass for a small size.
            product = b.smul_with_overflow(x, y)
            limit = b.xor(b.ashr(b.xor(x, y), t.int64(63)), t.int64(_LARGEST))
            return b.select(b.extract_value(product, 1), limit, b.extract_value(product, 0))
        return t.intrinsic(b, {"add": "sadd.sat", "min": "smin", "max": "smax"}[operator], x, y)

    def base(self, view: p.View) -> ir.Value:
        if isinstance(view.base, str):
            return self.expr(view.base)
        if view.space == "input":
            return self.word(self.inputs, view.base * _TENSOR_WORDS + _DATA)
        return self.word(self.b.load(self.field("weights"), typ=t.POINTER), view.base)

    def pointer(self, view: p.View) -> ir.Value:
        return self.b.inttoptr(self.b.add(self.base(view), self.expr(view.offset)), t.POINTER)

    def fail_if(self, condition: ir.Value, error: int, values: Sequence[p.Expr]) -> None:
        numbers = list(map(self.expr, values))
        with self.b.if_then(condition, likely=False):
            self.b.store(t.int64(error), self.field("error"))
            for position, number in enumerate(numbers):
                self.b.store(number, self.field("error_values", position))
            self.b.ret(ir.Constant(t.I32, abi.FAILED))

    def is_zero(self, value: ir.Value) -> ir.Value:
        return self.b.icmp_signed("==", value, t.int64(0))

    def reserve(self, slot: int, size: ir.Value, keep: bool) -> ir.Value:
        b = self.b
        storage = t.element_pointer(
            b, b.load(self.field("storages"), typ=t.POINTER), slot * _STORAGE_WORDS
        )
        reserve = self.callback("reserve", abi.Reserve)
        return b.ptrtoint(b.call(reserve, [storage, size, t.int64(int(keep))]), t.I64)

    def output(self, x: p.Output) -> None:
        b, first = self.b, x.index * _TENSOR_WORDS
        shape = self.word(self.outputs, first + _SHAPE, t.POINTER)
        for axis, dim in enumerate(x.shape):
            b.store(self.expr(dim), t.element_pointer(b, shape, axis))
        if self.shapes_only:
            return
        size, given = self.expr(x.size), self.word(self.outputs, first + _DATA)
        with b.if_then(self.is_zero(given), likely=False):
            b.store(
                self.reserve(x.slot, size, keep=False),
                t.element_pointer(b, self.outputs, first + _DATA),
            )
        data = self.word(self.outputs, first + _DATA)
        small = b.and_(
            b.not_(self.is_zero(given)),
            b.icmp_signed("<", self.word(self.outputs, first + _CAPACITY), size),
        )
        self.fail_if(b.or_(self.is_zero(data), small), x.error, [x.size])
        self.assign(x.register, data)

    def draw(self, x: p.Draw) -> None:
        """Gives a random operator two words: the number of earlier draws, and new random bits."""
        b, size = self.b, t.int64(p.DRAW_BYTES)
        storages = b.load(self.field("storages"), typ=t.POINTER)
        first = self.is_zero(
            self.word(storages, x.slot * _STORAGE_WORDS + abi.Storage.data.offset // 8)
        )
        address = self.reserve(x.slot, size, keep=True)
        self.fail_if(self.is_zero(address), x.error, [p.DRAW_BYTES])
        state = b.inttoptr(address, t.POINTER)
        bits = t.element_pointer(b, state, 1)
        with b.if_then(first, likely=False):
            b.store(t.int64(0), state)
            b.store(address, bits)  # This stays if the system has no random bits to give.
        # New bits at every draw, or a forked child would repeat its parent's numbers.
        t.call(b, "getentropy", t.I32, bits, t.int64(8))
        t.call(b, "memmove", t.POINTER, self.pointer(x.target), state, size)
        b.store(b.add(self.word(state, 0), t.int64(1)), state)

    def stop_if_asked(self) -> None:
        b = self.b
        if self.clock is None:
            self.clock = t.stack_array(self.entry, t.I64, 3)  # A timespec, and the last tick.
            self.entry.store(t.int64(-1), t.element_pointer(self.entry, self.clock, 2))
        error = b.load(self.field("error"), typ=t.I64)
        with b.if_then(b.icmp_signed("==", error, t.int64(abi.STOPPABLE))):
            coarse = ir.Constant(t.I32, _CLOCK_MONOTONIC_COARSE)
            t.call(b, "clock_gettime", t.I32, coarse, self.clock)
            seconds, nanoseconds, last = (self.word(self.clock, index) for index in range(3))
            tick = b.lshr(b.add(b.mul(seconds, t.int64(10**9)), nanoseconds), t.int64(_TICK_BITS))
            b.store(tick, t.element_pointer(b, self.clock, 2))
            # The first iteration does not ask: `last` is -1, the largest unsigned number.
            with b.if_then(b.icmp_unsigned(">", tick, last), likely=False):
                should_stop = self.callback("should_stop", abi.ShouldStop)
                with b.if_then(b.icmp_signed("!=", b.call(should_stop, []), ir.Constant(t.I32, 0))):
                    b.ret(ir.Constant(t.I32, abi.STOPPED))

    def table(self, kind: ir.Type, items: Sequence[str]) -> ir.Value:
        module, text = self.b.module, ", ".join(f"{kind} {item}" for item in items)
        contents = t.literal(ir.ArrayType(kind, len(items)), f"[{text}]")
        return t.constant_global(module, module.get_unique_name("table"), contents)

    def record(self, call: p.Call, arguments: ir.Value, start: int) -> str:
        """A `Call` structure, whose `Arg`s begin at word `start` of a table."""
        fields = {
            "kernel": t.typed(self.kernels[call.kernel]),
            "args": f"ptr getelementptr (i64, {t.typed(arguments)}, i64 {start})",
            "count": f"i64 {len(call.tensors) + len(call.dims)}",
            "parallel": f"i64 {int(self.program.kernels[call.kernel].parallel)}",
        }
        return "{" + ", ".join(fields[field[0]] for field in abi.Call._fields_) + "}"

    def launch(self) -> None:
        """Emits one launch for all the calls that have been collected since the last."""
        calls, self.pending, b = self.pending, [], self.b
        if not calls:
            return
        frame: dict[object, tuple[int, ir.Value]] = {}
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
                    frame[key] = len(frame), b.add(self.base(view), self.expr(moving))
                words += [frame[key][0], fixed]
            for dim in call.dims:
                words += [frame.setdefault(dim, (len(frame), self.expr(dim)))[0], 0]
        array = t.stack_array(self.entry, t.I64, max(len(frame), 1))
        for slot, value in frame.values():
            b.store(value, t.element_pointer(b, array, slot))
        arguments = self.table(t.I64, list(map(str, words)))
        records = [self.record(call, arguments, start) for call, start in zip(calls, starts)]
        scratch = t.int64(0)
        for size in dict.fromkeys(call.scratch for call in calls):
            scratch = self.operate("max", scratch, self.expr(size))
        launch = self.callback("launch", abi.Launch)
        status = b.call(
            launch,
            [self.context, self.table(_CALL_TYPE, records), t.int64(len(calls)), array, scratch],
        )
        with b.if_then(b.icmp_signed("!=", status, ir.Constant(t.I32, abi.OK)), likely=False):
            b.ret(ir.Constant(t.I32, abi.NO_SCRATCH))

    def instruction(self, x: p.Instruction) -> None:
        b = self.b
        match x:
            case p.Call():
                self.pending.append(x)
            case p.Assign():
                self.assign(x.register, self.expr(x.value))
            case p.ReadDim():
                self.assign(
                    x.register,
                    self.word(
                        self.word(self.inputs, x.input * _TENSOR_WORDS + _SHAPE, t.POINTER), x.axis
                    ),
                )
            case p.ReadElement():
                self.assign(x.register, self.word(self.pointer(x.tensor), x.index))
            case p.Check():
                self.fail_if(self.is_zero(self.expr(x.condition)), x.error, x.values)
            case p.Reserve():
                data = self.reserve(x.slot, self.expr(x.size), x.keep)
                self.fail_if(self.is_zero(data), x.error, [x.size])
                self.assign(x.register, data)
            case p.Output():
                self.output(x)
            case p.Copy():
                t.call(
                    b,
                    "memmove",
                    t.POINTER,
                    self.pointer(x.target),
                    self.pointer(x.source),
                    self.expr(x.size),
                )
            case p.Draw():
                self.draw(x)
            case p.If():
                with b.if_else(self.is_zero(self.expr(x.condition))) as arms:
                    for arm, body in zip(arms, (x.otherwise, x.then), strict=True):
                        with arm:
                            self.block(body)
            case p.While():
                test = b.append_basic_block("while")
                b.branch(test)
                b.position_at_end(test)
                self.computed.clear()
                with b.if_then(b.not_(self.is_zero(self.expr(x.condition)))):
                    self.stop_if_asked()
                    self.block(x.body)
                    b.branch(test)

    def block(self, instructions: Sequence[p.Instruction]) -> None:
        self.computed.clear()
        for x in instructions:
            if not isinstance(x, p.Call):
                self.launch()
            self.instruction(x)
        self.launch()
        self.computed.clear()


def emit_host(module: ir.Module, program: p.Program, kernels: Sequence[ir.Function]) -> None:
    for function in program.functions:
        for symbol, body in ((function.symbol, function.body), (function.shapes_symbol, None)):
            emitter = _Emitter(
                ir.Function(module, _ENTRY_TYPE, symbol), program, kernels, body is None
            )
            emitter.block((*function.prologue, *(body or ())))
            emitter.b.ret(ir.Constant(t.I32, abi.OK))
            emitter.entry.branch(emitter.start)
            native = emitter.start.parent
            if sum(len(block.instructions) for block in native.blocks) > _LONGEST_OPTIMIZED:
                native.attributes.update(("noinline", "optnone"))
