"""A program as text for people to read."""

import re
from collections.abc import Iterator, Sequence

from tilewright.runtime.program import program as vm

_INFIX = {"add": ("+", 1), "mul": ("*", 2), "floordiv": ("//", 2)}


def as_declared(text: str) -> str:
    """Drops the numbers that tell dimensions of one name apart, so that `n~1` is `n`."""
    # IR text quotes a name that has a number, and may not need to quote it without.
    return re.sub(r'"([A-Za-z_]\w*)~\d+"|(?<=.)~\d+', r"\1", text)


def format_expr(expr: vm.Expr, binding: int = 0) -> str:
    """`binding` is the precedence of the enclosing operator, which decides on parentheses."""
    if not isinstance(expr, tuple):
        return str(expr)
    operator, left, right = expr
    if operator not in _INFIX:
        return f"{operator}({format_expr(left)}, {format_expr(right)})"
    sign, strength = _INFIX[operator]
    text = f"{format_expr(left, strength)} {sign} {format_expr(right, strength + 1)}"
    return f"({text})" if strength < binding else text


def _format_all(exprs: Sequence[vm.Expr]) -> str:
    return ", ".join(map(format_expr, exprs))


def format_type(dtype: str, shape: Sequence[vm.Expr]) -> str:
    return f"{dtype}[{_format_all(shape)}]"


def format_place(program: vm.Program, function: vm.Function, view: vm.View) -> str:
    """Where a view starts: `%input`, `@weight` or a register, and an offset in bytes."""
    if view.space == "input":
        base = f"%{function.arguments[int(view.base)].name}"
    elif view.space == "weight":
        base = f"@{program.weights[int(view.base)].name}"
    else:
        base = str(view.base)
    return base if view.offset == 0 else f"{base}+{format_expr(view.offset, 3)}"


def format_program(program: vm.Program) -> str:
    return "\n\n".join("\n".join(_Lister(program, f).lines()) for f in program.functions) + "\n"


class _Lister:
    def __init__(self, program: vm.Program, function: vm.Function) -> None:
        self._program = program
        self._function = function

    def lines(self) -> Iterator[str]:
        function = self._function
        inputs = ", ".join(f"%{i.name}: {format_type(i.dtype, i.shape)}" for i in function.inputs)
        outputs = ", ".join(f"{o.name}: {format_type(o.dtype, o.shape)}" for o in function.outputs)
        yield f"function {function.name}({inputs}) -> ({outputs}):"
        yield from (f"  state %{x.name}: {format_type(x.dtype, x.shape)}" for x in function.states)
        yield from self._block(function.prologue + function.body)

    def _block(self, steps: Sequence[vm.Instruction]) -> Iterator[str]:
        for step in steps:
            yield from (f"  {line}" for line in self._step(step))

    def _view(self, view: vm.View) -> str:
        place = format_place(self._program, self._function, view)
        return f"{place}: {format_type(view.dtype, view.shape)}"

    def _state(self, index: int, shape: Sequence[vm.Expr]) -> str:
        info = self._function.states[index]
        return f"%{info.name}: {format_type(info.dtype, shape)}"

    def _step(self, step: vm.Instruction) -> Iterator[str]:
        match step:
            case vm.Assign(register, value):
                yield f"{register} = {format_expr(value)}"
            case vm.ReadDim(register, index, axis):
                yield f"{register} = dim %{self._function.arguments[index].name}, {axis}"
            case vm.ReadElement(register, tensor, index):
                yield f"{register} = element {index} of {self._view(tensor)}"
            case vm.Check(condition, error):
                message = "{}".join(self._program.errors[error])
                yield f"check {format_expr(condition)} else {message!r}"
            case vm.Reserve(register, slot, size, keep):
                how = ", keeping its contents" if keep else ", zeroed" * step.zeroed
                yield f"{register} = reserve slot {slot}, {format_expr(size)} bytes{how}"
            case vm.Output(register, index, shape):
                info = self._function.outputs[index]
                yield f"{register} = output {info.name}: {format_type(info.dtype, shape)}"
            case vm.NextState(register, index, shape):
                yield f"{register} = next {self._state(index, shape)}"
            case vm.KeepState(index, shape):
                yield f"keep {self._state(index, shape)}"
            case vm.MakeRoom(index, kept, length):
                span = f"{format_expr(kept)} to {format_expr(length)}"
                yield f"{self._function.states[index].room} = room for positions {span}"
            case vm.Copy(target, source):
                yield f"copy {self._view(source)} -> {self._view(target)}"
            case vm.Draw(target, slot):
                yield f"draw from slot {slot} -> {self._view(target)}"
            case vm.Call():
                yield self._call(step)
            case vm.If(condition, then, otherwise):
                yield f"if {format_expr(condition)}:"
                yield from self._block(then)
                if otherwise:
                    yield "else:"
                    yield from self._block(otherwise)
            case vm.While(condition, body):
                yield f"while {format_expr(condition)}:"
                yield from self._block(body)

    def _call(self, call: vm.Call) -> str:
        kernel = self._program.kernels[call.kernel]
        tensors = {
            role: ", ".join(self._view(v) for v, r in zip(call.tensors, kernel.roles) if r == role)
            for role in ("read", "write", "workspace")
        }
        dims = f"<{_format_all(call.dims)}>" if call.dims else ""
        text = f"call {kernel.name}{dims}({tensors['read']}) -> ({tensors['write']})"
        return f"{text} using ({tensors['workspace']})" if tensors["workspace"] else text
