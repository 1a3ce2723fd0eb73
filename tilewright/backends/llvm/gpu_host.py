"""The host program for a GPU. It is the CPU's, except in how it reaches memory and kernels.

For those it calls the support code of `runtime/native/gpu/`, which goes in the same object file.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate

from tilewright.backends.llvm import types as t
from tilewright.backends.llvm.builder import Builder, Function, Module
from tilewright.backends.llvm.host import Emitter, emit_entry, emit_shapes, field_types
from tilewright.backends.llvm.machine import compile_ir
from tilewright.backends.llvm.objects import join
from tilewright.backends.llvm.support import gpu_support_object
from tilewright.backends.llvm.types import Value
from tilewright.runtime.native import abi
from tilewright.runtime.program import program as p

FLAG = "%flag"
"""The register with the address of the context's flag, which a failed check raises."""


class _GpuEmitter(Emitter):
    call_fields = field_types(abi.GpuCall)

    def __init__(
        self, function: Function, program: p.Program, source: p.Function, shapes_only: bool
    ) -> None:
        super().__init__(function, program, source, shapes_only)
        self.first_launches = [0, *accumulate(len(x.threads) for x in program.kernels)]
        self.counts: dict[p.View, int] = {}
        """How many elements the host reads of each tensor."""
        for x in (x for each in program.functions for x in p.walk(each.body)):
            if isinstance(x, p.ReadElement):
                self.counts[x.tensor] = max(self.counts.get(x.tensor, 0), x.index + 1)
        self.fetched: dict[p.View, Value] = {}
        """The host's copies of tensors. They are valid only until the next other instruction."""
        self.assign(FLAG, self.word(self.context, abi.GpuContext.flag.offset // 8))

    def ask(self, name: str, *arguments: Value) -> None:
        """Calls the support code, which notes the reason if it fails."""
        status = self.b.call(name, t.I32, self.context, *arguments)
        with self.b.leaving_if(self.is_set(status), abi.FAILED):
            pass

    def reserve(self, slot: int, size: Value, keep: bool, zeroed: bool = False) -> Value:
        operands = self.context, self.storage(slot), size, t.int64(int(keep)), t.int64(int(zeroed))
        return self.b.cast("ptrtoint", self.b.call("tw_gpu_reserve", t.POINTER, *operands), t.I64)

    def element(self, x: p.ReadElement) -> Value:
        if x.tensor not in self.fetched:
            count = self.counts[x.tensor]
            self.fetched[x.tensor] = copy = self.entry.stack_array(t.I64, count, "elements")
            self.ask("tw_gpu_read", copy, self.pointer(x.tensor), t.int64(count))
        return self.word(self.fetched[x.tensor], x.index)

    def wait(self) -> None:
        self.ask("tw_gpu_wait")

    def copy(self, x: p.Copy) -> None:
        self.ask("tw_gpu_copy", self.pointer(x.target), self.pointer(x.source), self.expr(x.size))

    def draw(self, x: p.Draw) -> None:
        self.ask("tw_gpu_draw", self.pointer(x.target))

    def sizes(self, call: p.Call) -> Sequence[p.Expr]:
        return (*call.dims, *call.grids)

    def describe(self, call: p.Call) -> Mapping[str, object]:
        return {"first": self.first_launches[call.kernel], "launches": len(call.grids)}

    def submit(self, calls: Sequence[p.Call], table: Value, frame: Value) -> None:
        self.ask("tw_gpu_launch", table, t.int64(len(calls)), frame)

    def instruction(self, x: p.Instruction) -> None:
        if not isinstance(x, p.ReadElement):
            self.fetched.clear()
        super().instruction(x)

    def block(self, instructions: Sequence[p.Instruction]) -> None:
        super().block(instructions)
        self.fetched.clear()


def _structure(kind: type, **fields: object) -> tuple[str, str]:
    """The type and the value of a constant of one of `abi`'s structures."""
    types = field_types(kind)
    values = ", ".join(f"{each} {fields[name]}" for name, each in types.items())
    return f"{{{', '.join(types.values())}}}", f"{{{values}}}"


def _emit_program(module: Module, program: p.Program) -> None:
    """`tw_gpu_program`, from which the support code learns the launches' functions and sizes."""

    def text(string: str) -> str:
        data = string.encode(errors="backslashreplace") + b"\0"
        escaped = "".join(f"\\{byte:02x}" for byte in data)
        name = f"text.{len(module.definitions)}"
        return module.constant(name, f'[{len(data)} x i8] c"{escaped}"').name

    records = [
        _structure(abi.GpuKernel, **x._asdict() | {"symbol": text(x.symbol), "name": text(k.name)})
        for k in program.kernels
        for x in k.launches()
    ]
    table = "null"
    if records:
        items = ", ".join(" ".join(record) for record in records)
        table = module.constant("kernels", f"[{len(records)} x {records[0][0]}] [{items}]").name
    steps = (x for function in program.functions for x in p.walk(function.body))
    has_flag = int(any(FLAG in p.registers_read(x) for x in steps))
    whole = _structure(abi.GpuProgram, kernels=table, count=len(records), has_flag=has_flag)
    module.definitions["tw_gpu_program"] = f"@tw_gpu_program = constant {' '.join(whole)}"


def host_object(program: p.Program, triple: str) -> bytes:
    """An object file with the program's entries and the support code."""
    module = Module()
    _emit_program(module, program)
    for function in program.functions:
        emit_shapes(module, program, function)
        body = replace(function, symbol=f"{function.symbol}_body")
        emit_entry(module, program, body, _GpuEmitter)
        entry = Function(module, function.symbol, t.I32)
        params = [entry.param(t.POINTER, name) for name in ("context", "inputs", "outputs")]
        b = Builder(entry, entry.block("entry"))
        status = b.call("tw_gpu_run", t.I32, *params, Value(t.POINTER, f"@{body.symbol}"))
        b.effect(f"ret {status.typed}")
        entry.finish("nounwind")
    return join([compile_ir(module.text(triple), triple), gpu_support_object(triple)])
