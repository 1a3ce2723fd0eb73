"""Consecutive kernel calls, resolved once for each set of sizes.

All their arguments lie in one array of words. Each word is the sum of two values, such as an
address and an offset. So new sizes cost one evaluation of each distinct expression, new addresses
cost one NumPy gather, and a warm run costs only the launches.
"""

import itertools
from collections import OrderedDict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, cast

import numpy as np

from tilewright.errors import Error
from tilewright.runtime.cuda.code import CudaCode
from tilewright.runtime.cuda.graph import Graph
from tilewright.runtime.execution.context import Action, Frame
from tilewright.runtime.program import program as vm
from tilewright.runtime.program.program import evaluate
from tilewright.runtime.tensors.cuda.driver import Gpu

Batched: TypeAlias = vm.Assign | vm.Check | vm.Call
"""The instructions whose effect on the host depends on nothing but registers."""

_Launch: TypeAlias = tuple[Any, tuple[int], tuple[int], memoryview, int]
_Key = TypeVar("_Key", bound=Hashable)
_Value = TypeVar("_Value")

_PLANS_KEPT = 64
_GRAPHS_KEPT = 16


@dataclass
class Kernels:
    """A program's kernels on one GPU, and how one context launches them."""

    code: CudaCode
    gpu: Gpu
    functions: dict[str, Any]
    capturing: bool = False
    """Whether each batch is captured as a CUDA graph, and then replayed."""
    captures: int = 0


def in_batches(
    steps: Sequence[vm.Instruction], kernels: Kernels, *, in_loop: bool
) -> list[vm.Instruction | Action]:
    """A batch ends where the host needs a result, memory or a decision."""

    def joins(step: vm.Instruction) -> bool:
        if isinstance(step, vm.Check):
            # A check of data, such as a Gather's indices, would need a new plan at every run.
            return from_data.isdisjoint(_mentioned(step.condition, *step.values))
        return isinstance(step, vm.Assign | vm.Call)

    from_data = kernels.code.data_registers
    result: list[vm.Instruction | Action] = []
    for joined, group in itertools.groupby(steps, joins):
        if joined:
            result.append(Batch(cast(list[Batched], list(group)), kernels, in_loop=in_loop).run)
        else:
            result += group
    return result


def _mentioned(*exprs: vm.Expr) -> Iterator[str]:
    """The registers that expressions read."""
    for expr in exprs:
        if isinstance(expr, str):
            yield expr
        elif isinstance(expr, tuple):
            yield from _mentioned(*expr[1:])


def _remember(kept: OrderedDict[_Key, _Value], key: _Key, value: _Value, limit: int) -> _Value:
    kept[key] = value
    kept.move_to_end(key)
    if len(kept) > limit:
        kept.popitem(last=False)
    return value


@dataclass(frozen=True)
class _Site:
    """One launch in the program."""

    name: str
    function: Any
    blocks: int
    """Which of a plan's values is its number of blocks."""
    threads: tuple[int]
    words: slice
    shared_bytes: int


@dataclass(frozen=True)
class _Plan:
    """The values of expressions, the assigned registers and the launches, for one set of sizes."""

    values: list[int]
    assigned: dict[str, int]
    launches: list[_Launch]


class Batch:
    def __init__(self, steps: Sequence[Batched], kernels: Kernels, *, in_loop: bool) -> None:
        self._kernels = kernels
        self._in_loop = in_loop
        self._recipe: list[vm.Assign | vm.Check | vm.Expr] = []
        """What `_plan` goes through. Each expression in it gives the next of a plan's values."""
        self._count = 0
        self._indices: dict[vm.Expr, int] = {}
        self._needed: dict[str, None] = {}
        self._assigned: set[str] = set()
        self._bases: dict[tuple[str, int | str], int] = {}
        self._sites: list[_Site] = []
        self._terms: list[tuple[int, int]] = []
        for step in steps:
            self._add(step)
        self._left, self._right = np.array(self._terms, np.intp).reshape(-1, 2).T.copy()
        self._words = np.zeros(len(self._terms), np.int64)
        self._arguments = [self._words[site.words].data for site in self._sites]
        self._plans: OrderedDict[tuple[int, ...], _Plan] = OrderedDict()
        self._graphs: OrderedDict[Hashable, Graph | None] = OrderedDict()
        self._filled: Hashable = None

    def run(self, frame: Frame) -> None:
        """Queue the launches, and leave the registers as the instructions would."""
        registers, tables = frame.registers, frame.addresses
        sizes = tuple([registers[name] for name in self._needed])
        plan = self._plans.get(sizes) or self._plan(sizes)
        _remember(self._plans, sizes, plan, _PLANS_KEPT)
        registers.update(plan.assigned)
        if not plan.launches:
            return
        addresses = [tables[space][base] for space, base in self._bases]
        key, kernels = (sizes, *addresses), self._kernels

        def launch_all(stream: Any) -> None:
            if key != self._filled:
                self._filled = None  # Ctrl-C could leave the words half written.
                # `_terms` counts values from 0 upwards, and addresses from -1 downwards.
                values = np.array([*plan.values, *reversed(addresses)], np.int64)
                np.add(values[self._left], values[self._right], out=self._words)
                self._filled = key
            for launch, blocks, threads, arguments, shared_bytes in plan.launches:
                launch(blocks, threads, arguments, shared_bytes, stream)

        graph = self._graphs.get(key)
        if kernels.capturing:
            # In a loop, arguments may differ at every turn, so capture only those that recur.
            if graph is None and (key in self._graphs or not self._in_loop):
                graph = Graph(kernels.gpu, launch_all)
                kernels.captures += 1
            _remember(self._graphs, key, graph, _GRAPHS_KEPT)
        if graph is None:
            launch_all(kernels.gpu.stream)
        else:
            graph.launch()

    def _add(self, step: Batched) -> None:
        match step:
            case vm.Assign(register, value):
                self._need(value)
                if register in self._needed or register in self._assigned:
                    self._indices.clear()  # An expression seen earlier may now mean another value.
                self._assigned.add(register)
                self._recipe.append(step)
            case vm.Check(condition, _, values):
                self._need(condition, *values)
                self._recipe.append(step)
            case vm.Call():
                self._add_call(step)

    def _add_call(self, call: vm.Call) -> None:
        kernel = self._kernels.code.program.kernels[call.kernel]
        start = len(self._terms)
        for view in call.tensors:
            base = self._bases.setdefault((view.space, view.base), len(self._bases))
            self._terms.append((-1 - base, self._value(view.offset)))
        self._terms += [(self._value(0), self._value(dim)) for dim in call.dims]
        words = slice(start, len(self._terms))
        for blocks, (symbol, threads, shared) in zip(call.grids, kernel.launches(), strict=True):
            # pycuda's public wrappers pack the arguments anew at every launch.
            function = self._kernels.functions[symbol]._launch_kernel
            self._sites.append(
                _Site(kernel.name, function, self._value(blocks), (threads,), words, shared)
            )

    def _need(self, *exprs: vm.Expr) -> None:
        self._needed.update(
            {name: None for name in _mentioned(*exprs) if name not in self._assigned}
        )

    def _value(self, expr: vm.Expr) -> int:
        """The index of the expression among a plan's values."""
        if expr not in self._indices:
            self._need(expr)
            self._recipe.append(expr)
            self._indices[expr] = self._count
            self._count += 1
        return self._indices[expr]

    def _plan(self, sizes: tuple[int, ...]) -> _Plan:
        registers = dict(zip(self._needed, sizes))
        values: list[int] = []
        for item in self._recipe:
            if isinstance(item, vm.Assign):
                registers[item.register] = evaluate(item.value, registers)
            elif isinstance(item, vm.Check):
                self._kernels.code.program.require(item, registers)
            else:
                values.append(evaluate(item, registers))
        gpu = self._kernels.gpu
        launches: list[_Launch] = []
        for site, arguments in zip(self._sites, self._arguments):
            blocks = values[site.blocks]
            if blocks > gpu.max_blocks:
                raise Error(
                    f"kernel '{site.name}' needs a grid of {blocks} blocks, but {gpu} allows "
                    f"{gpu.max_blocks}; use smaller inputs"
                )
            if blocks > 0:
                launches.append(
                    (site.function, (blocks,), site.threads, arguments, site.shared_bytes)
                )
        return _Plan(values, {name: registers[name] for name in self._assigned}, launches)
