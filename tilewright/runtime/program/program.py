"""A compiled program as plain data: what the vm dialect becomes, and what files store.

The LLVM backend compiles these instructions to the native host program, and the stepper
interprets the very same ones. All state is in named 64-bit registers, which hold dimensions
and addresses alike.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from tilewright.errors import Error

Operator: TypeAlias = Literal["add", "mul", "floordiv", "min", "max", "eq"]
Role: TypeAlias = Literal["read", "write", "workspace"]

PACKED = "_packed"
"""`main_packed` is the twin of `main` that takes its weight arguments already packed."""

OTHER_RANKS = "_ranks_"
"""`main_ranks_3_1` does what `main` does, if two inputs that declare no rank have ranks 3 and 1."""

MODEL_PARAMS = "model_params"
"""The function that returns the weights which `main` takes as arguments, if it takes any."""

CODE_MARK = "tilewright.code"
"""An empty last weight, which carries the code's fingerprint if no other weight does."""

ADDED_LATER = {"added_later": True}
"""Marks a field that format version 1 lacks. Files leave it out while it has its default."""

Expr: TypeAlias = "int | str | tuple[Operator, Expr, Expr]"
"""A literal, a register's name, or an operation.

`add` and `mul` saturate at the limits of int64, so that a size which overflows fails to allocate.
`floordiv` rounds down, and takes a divisor below 1 as 1. `eq` gives 1 or 0.
"""

_OPERATORS: dict[Operator, Callable[[int, int], int]] = {
    "add": operator.add,
    "mul": operator.mul,
    "eq": lambda left, right: int(left == right),
    "floordiv": lambda left, right: left // max(right, 1),
    "min": min,
    "max": max,
}


def evaluate(expr: Expr, registers: Mapping[str, int]) -> int:
    if isinstance(expr, str):
        return registers[expr]
    if not isinstance(expr, tuple):
        return expr
    name, left, right = expr
    exact = _OPERATORS[name](evaluate(left, registers), evaluate(right, registers))
    return max(-(2**63), min(exact, 2**63 - 1))


def name_for_ranks(function: str, ranks: Sequence[int]) -> str:
    return function + OTHER_RANKS + "_".join(map(str, ranks))


def registers_in(*exprs: Expr) -> set[str]:
    names = {expr for expr in exprs if isinstance(expr, str)}
    return names.union(*(registers_in(*expr[1:]) for expr in exprs if isinstance(expr, tuple)))


ABSENT = -2
"""What `Output` reports for an axis that the output lacks in this run. C calls it TWI_ABSENT."""


def present(shape: Sequence[int]) -> tuple[int, ...]:
    """An output's shape, from the one that was reported."""
    return tuple(size for size in shape if size != ABSENT) if ABSENT in shape else tuple(shape)


@dataclass(frozen=True)
class TensorInfo:
    """An input or output. An open dimension of an input is a register named after it."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    written: bool = False
    """An input that the function updates in place. Only bare tir functions have these."""


@dataclass(frozen=True)
class StateInfo:
    """An input whose value is what an output had in the run before."""

    name: str
    dtype: str
    shape: tuple[Expr, ...]
    axis: int | None
    """The axis along which it grows, if any."""
    output: str
    in_place: bool
    """Whether it stays where it is. If not, runs write to its two blocks of memory in turn."""
    room: str = ""
    """If runs append to it in place, the register with the number of positions that its memory
    has along `axis`. States with the same register grow together."""


@dataclass(frozen=True)
class WeightInfo:
    name: str
    dtype: str
    shape: tuple[int, ...]
    layout: str = ""
    """The fingerprint of the code that this weight fits. Weights of one source share it.

    It is empty if this is the model's weight as it was, and the code is right for any values.
    """


@dataclass(frozen=True)
class View:
    """A row-major tensor, `offset` bytes into an input, a weight or a register's address.

    Here and in `ReadDim`, the numbers of the inputs go on through the function's states.
    """

    space: Literal["input", "weight", "register"]
    base: int | str
    offset: Expr
    dtype: str
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class Assign:
    register: str
    value: Expr


@dataclass(frozen=True)
class ReadDim:
    """Set a register to one dimension of an input."""

    register: str
    input: int
    axis: int


@dataclass(frozen=True)
class ReadElement:
    """Set a register to element `index` of an int64 tensor."""

    register: str
    tensor: View
    index: int


@dataclass(frozen=True)
class Check:
    """Fail with `Program.errors[error]` if `condition` is 0."""

    condition: Expr
    error: int
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True)
class Reserve:
    """Grow storage `slot` of the context to `size` bytes, and put its address in a register.

    Growing loses the contents unless `keep` is set. If it fails, the error's one value is `size`.
    """

    register: str
    slot: int
    size: Expr
    keep: bool
    error: int
    zeroed: bool = field(default=False, metadata=ADDED_LATER)
    """On a GPU, growing fills the storage with zeros. It holds counters that kernels reset."""


@dataclass(frozen=True)
class Output:
    """Report an output's shape to the caller, and put the address of its data in a register.

    That is the caller's buffer, which must hold `size` bytes, or else storage `slot`. If neither
    can be had, the error's one value is `size`. A dimension may be `ABSENT`.
    """

    register: str
    index: int
    shape: tuple[Expr, ...]
    size: Expr
    slot: int
    error: int


@dataclass(frozen=True)
class NextState:
    """Put the address of a state's spare block, of `size` bytes, in a register.

    If the run succeeds, that is the state's value. If there is no memory, the error's value is
    `size`.
    """

    register: str
    index: int
    shape: tuple[Expr, ...]
    size: Expr
    error: int


@dataclass(frozen=True)
class KeepState:
    """If the run succeeds, a state stays where it is, and has this shape."""

    index: int
    shape: tuple[Expr, ...]


@dataclass(frozen=True)
class MakeRoom:
    """Prepare to write the positions from `kept` to `length` of a state, and of those that grow
    with it. They may move, and their `room` register is set. The error's one value is `length`.
    """

    index: int
    kept: Expr
    length: Expr
    error: int


@dataclass(frozen=True)
class Copy:
    target: View
    source: View
    size: Expr


DRAW_BYTES = 16


@dataclass(frozen=True)
class Draw:
    """Write two int64s: how often the context has drawn before, and new random bits.

    The bits come from the system, and storage `slot` keeps the count.
    If the slot cannot be had, the error's one value is its size.
    """

    target: View
    slot: int
    error: int


@dataclass(frozen=True)
class Call:
    """Run `Program.kernels[kernel]`. Its arguments are the tensors' addresses, then `dims`."""

    kernel: int
    tensors: tuple[View, ...]
    dims: tuple[Expr, ...]
    scratch: Expr = 0
    """Bytes of scratch space for each thread."""
    nodes: tuple[str, ...] = ()
    """The model's nodes that this call came from."""
    grids: tuple[Expr, ...] = ()
    """On a GPU, the number of blocks in each of the kernel's launches. 0 skips a launch."""


@dataclass(frozen=True)
class If:
    condition: Expr
    then: tuple[Instruction, ...]
    otherwise: tuple[Instruction, ...]


@dataclass(frozen=True)
class While:
    condition: Expr
    body: tuple[Instruction, ...]


Instruction: TypeAlias = (
    Assign | ReadDim | ReadElement | Check | Reserve | Output | Copy | Draw | Call | If | While
    | NextState | KeepState | MakeRoom
)  # fmt: skip


class Launch(NamedTuple):
    """One of a kernel's functions on a GPU."""

    symbol: str
    threads: int
    shared_bytes: int


@dataclass(frozen=True)
class Kernel:
    name: str
    """Says what was fused, as in `fused_conv_add_relu`."""
    symbol: str
    roles: tuple[Role, ...]
    """What it does with each tensor argument."""
    parallel: bool
    threads: tuple[int, ...] = ()
    """On a GPU, the threads in a block of each launch. Launch `n` runs `f"{symbol}_{n}"`.

    Grids and blocks have one dimension, and every launch takes all of the call's arguments, each
    as 64 bits.
    """
    shared_bytes: tuple[int, ...] = field(default=(), metadata=ADDED_LATER)
    """The dynamic shared memory of each launch. Empty if none has any."""

    def launches(self) -> list[Launch]:
        shared = self.shared_bytes or (0,) * len(self.threads)
        return [
            Launch(f"{self.symbol}_{n}", *sizes)
            for n, sizes in enumerate(zip(self.threads, shared))
        ]


@dataclass(frozen=True)
class Function:
    """An entry point.

    `prologue` binds and checks the inputs' dimensions, and neither touches data nor reserves
    storage. It has an `Output` for each output whose shape follows from those. `body` runs next.
    """

    name: str
    symbol: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    prologue: tuple[Instruction, ...]
    body: tuple[Instruction, ...]
    states: tuple[StateInfo, ...] = field(default=(), metadata=ADDED_LATER)

    @property
    def arguments(self) -> tuple[TensorInfo | StateInfo, ...]:
        """What a `View` of an input or a `ReadDim` counts through."""
        return self.inputs + self.states

    @property
    def shapes_symbol(self) -> str:
        """The native function that runs the prologue alone, and reserves nothing."""
        return f"{self.symbol}_shapes"


@dataclass(frozen=True)
class Program:
    functions: tuple[Function, ...]
    kernels: tuple[Kernel, ...]
    weights: tuple[WeightInfo, ...]
    errors: tuple[tuple[str, ...], ...]
    """Messages, split where their values go, as in `("cannot allocate ", " bytes")`."""
    storages: int
    """How many storage slots a context needs."""

    def for_other_ranks(self, function: Function) -> list[Function]:
        """The functions that stand in for this one when its inputs have other ranks."""
        return [
            other
            for other in self.functions
            if other.name.startswith(function.name + OTHER_RANKS)
            and _tensors(other) == _tensors(function)
        ]

    def message(self, error: int, values: Sequence[int]) -> str:
        first, *rest = self.errors[error]
        return first + "".join(f"{value}{piece}" for value, piece in zip(values, rest))

    def allocation_errors(self) -> set[int]:
        steps = (step for function in self.functions for step in walk(function.body))
        return {step.error for step in steps if isinstance(step, Reserve | NextState | MakeRoom)}

    def require(self, check: Check, registers: Mapping[str, int]) -> None:
        if not evaluate(check.condition, registers):
            raise Error(self.message(check.error, [evaluate(x, registers) for x in check.values]))


def first_size(function: Function, state: StateInfo, axis: int) -> int | tuple[int, int]:
    """A dimension of a new state: a size, or the input and axis that the first run takes it from.

    An open dimension that no input shares is taken for the batch, an input's open first axis.
    """
    if isinstance(dim := state.shape[axis], int):
        return dim
    if axis == state.axis:
        return 0
    dims = [((n, a), d) for n, x in enumerate(function.inputs) for a, d in enumerate(x.shape)]
    same = (place for place, other in dims if other == dim)
    batches = (place for place, other in dims if place[1] == 0 and isinstance(other, str))
    return next(same, None) or next(batches, 1)


def _tensors(function: Function) -> list[list[tuple[str, str]]]:
    return [[(x.name, x.dtype) for x in each] for each in (function.inputs, function.outputs)]


def walk(instructions: Sequence[Instruction]) -> Iterator[Instruction]:
    """Every instruction in program order, those in branches and loops too."""
    for instruction in instructions:
        yield instruction
        if isinstance(instruction, If):
            yield from walk(instruction.then + instruction.otherwise)
        elif isinstance(instruction, While):
            yield from walk(instruction.body)


def registers_read(step: Instruction) -> set[str]:
    """By the instruction itself, not by those in its branches or its loop."""
    exprs: Sequence[Expr] = ()
    views: Sequence[View] = ()
    match step:
        case Assign():
            exprs = [step.value]
        case Check():
            exprs = [step.condition, *step.values]
        case Reserve():
            exprs = [step.size]
        case Output() | NextState():
            exprs = [step.size, *step.shape]
        case KeepState():
            exprs = step.shape
        case MakeRoom():
            exprs = [step.kept, step.length]
        case If() | While():
            exprs = [step.condition]
        case ReadElement():
            views = [step.tensor]
        case Draw():
            views = [step.target]
        case Copy():
            exprs, views = [step.size], [step.target, step.source]
        case Call():
            exprs, views = [*step.dims, *step.grids, step.scratch], step.tensors
        case ReadDim():
            pass
    return registers_in(*exprs, *(e for x in views for e in (x.base, x.offset, *x.shape)))
