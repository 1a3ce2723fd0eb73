"""Moves checks of data, such as a Gather's of its indices, from the host program to the GPU.

The host would have to wait for the values in mid-run. Instead, one thread tests them and raises a
flag, which the host looks at when the run has ended. The kernels in between do no harm, since they
clamp every index that comes from data.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, takewhile
from typing import cast

from tilewright.backends.llvm.gpu_host import FLAG
from tilewright.runtime.program import program as p

_OPERATORS: dict[p.Operator, str] = {
    "add": "tw_add_sizes({}, {})",
    "mul": "tw_multiply_sizes({}, {})",
    "floordiv": "tw_floordiv({}, tw_max({}, 1ll))",
    "min": "tw_min({}, {})",
    "max": "tw_max({}, {})",
    "eq": "(long long)({} == {})",
}


@dataclass(frozen=True)
class Deferred:
    program: p.Program
    """For the native host program. The stepper keeps the original, and so checks at once."""
    source: str
    """The CUDA C of the kernels that were added."""


def _reads_of(instructions: Sequence[p.Instruction]) -> Counter[str]:
    """How many of the instructions read each register."""
    return Counter(name for x in p.walk(instructions) for name in p.registers_read(x))


def _equates(e: p.Expr, data: set[str]) -> bool:
    """The compiler may rely on an equality, by using one side in place of the other."""
    if not isinstance(e, tuple) or data.isdisjoint(p.registers_in(e)):
        return False
    return e[0] == "eq" or _equates(e[1], data) or _equates(e[2], data)


class _Deferral:
    def __init__(self, program: p.Program) -> None:
        self.kernels = list(program.kernels)
        self.functions: dict[tuple[int, int, str], int] = {}
        """The index of each new kernel, by its numbers of tensors and sizes, and its statements."""
        self.readers = Counter[str]()

    def function(self, function: p.Function) -> p.Function:
        self.readers = _reads_of(function.body)
        return replace(function, body=tuple(self.block(function.body)))

    def block(self, steps: Sequence[p.Instruction]) -> Iterator[p.Instruction]:
        """Looks at each run of reads together with the steps after it that touch no tensor."""
        rest = list(steps)
        while rest:
            reads = list(takewhile(lambda x: isinstance(x, p.ReadElement), rest))
            count = len(reads) or 1
            step, rest = rest[0], rest[count:]
            if reads:
                after = list(takewhile(lambda x: isinstance(x, p.Check | p.Assign), rest))
                rest = rest[len(after) :]
                yield from self.defer(cast(list[p.ReadElement], reads), after)
            elif isinstance(step, p.If):
                then, otherwise = (tuple(self.block(x)) for x in (step.then, step.otherwise))
                yield p.If(step.condition, then, otherwise)
            elif isinstance(step, p.While):
                yield p.While(step.condition, tuple(self.block(step.body)))
            else:
                yield step

    def defer(
        self, reads: Sequence[p.ReadElement], after: Sequence[p.Instruction]
    ) -> Iterator[p.Instruction]:
        """If anything but these checks needs one of the values, the host has to wait anyway."""
        data = {x.register: x for x in reads}
        checks = [x for x in after if isinstance(x, p.Check)]
        checked = _reads_of(checks)
        needed = any(self.readers[name] > checked[name] for name in data)
        if needed or any(_equates(x.condition, set(data)) for x in checks):
            yield from (*reads, *after)
            return
        for moves, group in groupby(after, lambda x: bool(p.registers_read(x) & data.keys())):
            steps = list(group)
            yield from [self.call(cast(list[p.Check], steps), data)] if moves else steps

    def call(self, checks: Sequence[p.Check], data: dict[str, p.ReadElement]) -> p.Call:
        """All that the host knows becomes an argument, so checks of one form share a kernel."""
        tensors: dict[p.View, int] = {}
        sizes: list[p.Expr] = []

        def code(e: p.Expr) -> str:
            if data.keys().isdisjoint(p.registers_in(e)):
                sizes.append(e)
                return f"size{len(sizes) - 1}"
            if isinstance(e, tuple):
                return _OPERATORS[e[0]].format(code(e[1]), code(e[2]))
            read = data[cast(str, e)]
            return f"data{tensors.setdefault(read.tensor, len(tensors))}[{read.index}]"

        statements = ""
        for x in checks:
            statements += f"  if (!{code(x.condition)} && !flag[0]) {{\n"
            for position, value in enumerate(x.values, 1):
                statements += f"    flag[{position}] = {code(value)};\n"
            statements += f"    __threadfence_system();\n    flag[0] = {code(x.error + 1)};\n  }}\n"
        if (key := (len(tensors), len(sizes), statements)) not in self.functions:
            self.functions[key] = index = len(self.kernels)
            roles: tuple[p.Role, ...] = ("write", *("read" for _ in tensors))
            self.kernels.append(p.Kernel("check", f"tw_check_{index}", roles, False, (1,)))
        flag = p.View("register", FLAG, 0, "int64", ())
        return p.Call(self.functions[key], (flag, *tensors), tuple(sizes), grids=(1,))

    def source(self) -> Iterator[str]:
        for (tensors, sizes, statements), index in self.functions.items():
            params = ["volatile long long* flag"]
            params += [f"const long long* data{n}" for n in range(tensors)]
            params += [f"long long size{n}" for n in range(sizes)]
            head = f'extern "C" __global__ void {self.kernels[index].launches()[0].symbol}'
            yield f"\n{head}({', '.join(params)}) {{\n{statements}}}\n"


def defer_checks(program: p.Program) -> Deferred:
    if not any(kernel.threads for kernel in program.kernels):  # No module will be loaded.
        return Deferred(program, "")
    deferral = _Deferral(program)
    functions = tuple(map(deferral.function, program.functions))
    changed = replace(program, functions=functions, kernels=tuple(deferral.kernels))
    return Deferred(changed, "".join(deferral.source()))
