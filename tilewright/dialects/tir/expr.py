"""The values inside a kernel, as expression graphs.

In the dialect these are `arith` and `math` operations. Passes work on this form, because
substituting into a graph is much cheaper than cloning operations. Nodes are interned: equal
expressions are the same object, so shared subexpressions stay shared through every rewrite.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal, Self, TypeAlias

import numpy as np

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges, interning
from tilewright.dialects.tir.lazy import lazy

Scope: TypeAlias = Literal["global", "constant", "shared", "swizzled", "local", "counters"]
"""`constant` is global memory with the same contents in every run. `shared` belongs to a GPU's
block of threads, and `local` to one thread. `swizzled` is shared memory in which each row has its
16-byte pieces in another order, so that the pieces of one column lie in different banks.
`counters` is a GPU's global memory that holds zeros when the kernel starts, and in which the kernel
must leave zeros."""

SHARED = ("shared", "swizzled")

COMPARISONS = ("eq", "ne", "lt", "le")
FLOAT_FUNCTIONS = (
    *("exp", "expm1", "log", "log1p", "sqrt", "erf", "floor", "ceil", "roundeven"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)


class _Interned:
    """Calling such a class with equal fields gives the same object. Nothing may change a field."""

    __match_args__: ClassVar[tuple[str, ...]]

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), tuple(getattr(self, name) for name in self.__match_args__)

    @classmethod
    def _make(cls, key: Hashable, **attributes: object) -> Self:
        new = object.__new__(cls)
        vars(new).update(attributes)
        return interning.enter(key, new)


@dataclass(frozen=True, eq=False, init=False)
class Buffer(_Interned):
    name: str
    dtype: str
    shape: tuple[Dim, ...]
    scope: Scope = "global"

    def __new__(cls, name: str, dtype: str, shape: Sequence[Dim], scope: Scope = "global") -> Self:
        key = cls, name, dtype, (shape := tuple(shape)), scope
        return interning.find(key) or cls._make(
            key, name=name, dtype=dtype, shape=shape, scope=scope
        )

    @lazy
    def size(self) -> Dim:
        return sym.product(self.shape)

    @lazy
    def strides(self) -> tuple[Dim, ...]:
        return tuple(sym.strides(self.shape))

    @lazy
    def itemsize(self) -> int:
        return dtypes.itemsize(self.dtype)

    def substitute(self, dims: Mapping[str, Dim]) -> Buffer:
        return Buffer(
            self.name, self.dtype, [sym.substitute(d, dims) for d in self.shape], self.scope
        )

    def __getitem__(self, indices: Subscript | Sequence[Subscript]) -> Expr:
        return self.load(indices if isinstance(indices, Sequence) else (indices,))

    def load(self, indices: Sequence[Subscript], where: Sequence[Dim] = ()) -> Expr:
        """An element, or 0 unless each of `where` is at least 0. 16-bit floats are widened."""
        assert len(indices) == len(self.shape), f"{self} indexed by {indices}"
        return widen(Load(self, tuple(indices), tuple(where)))


class Expr(_Interned):
    dtype: str
    children: tuple[Expr, ...] = ()

    def __add__(self, other: Operand) -> Expr:
        return apply("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return apply("add", other, self)

    def __sub__(self, other: Operand) -> Expr:
        return apply("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return apply("sub", other, self)

    def __mul__(self, other: Operand) -> Expr:
        return apply("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return apply("mul", other, self)

    def __truediv__(self, other: Operand) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __neg__(self) -> Expr:
        return apply("neg", self) if self.dtype in dtypes.FLOATS else 0 - self

    def __lt__(self, other: Operand) -> Expr:
        return apply("lt", self, other)

    def __le__(self, other: Operand) -> Expr:
        return apply("le", self, other)

    def __gt__(self, other: Operand) -> Expr:
        return apply("lt", other, self)

    def __ge__(self, other: Operand) -> Expr:
        return apply("le", other, self)

    def __and__(self, other: Operand) -> Expr:
        return apply("and", self, other)

    def __or__(self, other: Operand) -> Expr:
        return apply("or", self, other)

    def __invert__(self) -> Expr:
        return apply("xor", self, 1 if self.dtype == "bool" else -1)


Subscript: TypeAlias = Dim | Expr
"""An index. One that is computed from data is clamped to its axis, so it is always safe."""

Operand: TypeAlias = Expr | float


@dataclass(frozen=True, eq=False, init=False)
class Const(Expr):
    dtype: str
    value: int | float

    def __new__(cls, dtype: str, value: float) -> Self:
        key = cls, dtype, repr(value)  # This keeps 0.0 apart from -0.0, and NaN equal to itself.
        return interning.find(key) or cls._make(key, dtype=dtype, value=value)


@dataclass(frozen=True, eq=False, init=False)
class Index(Expr):
    """An index expression, as a value."""

    value: Dim
    dtype = "int64"

    def __new__(cls, value: Dim) -> Self:
        return interning.find(key := (cls, value)) or cls._make(key, value=value)


@dataclass(frozen=True, eq=False, init=False)
class Test(Expr):
    """Whether each of some index expressions is at least 0."""

    conditions: tuple[Dim, ...]
    dtype = "bool"

    def __new__(cls, conditions: tuple[Dim, ...]) -> Self:
        return interning.find(key := (cls, conditions)) or cls._make(key, conditions=conditions)


@dataclass(frozen=True, eq=False, init=False)
class Load(Expr):
    buffer: Buffer
    indices: tuple[Subscript, ...]
    where: tuple[Dim, ...]

    def __new__(
        cls, buffer: Buffer, indices: tuple[Subscript, ...], where: tuple[Dim, ...]
    ) -> Self:
        return interning.find(key := (buffer, indices, where)) or cls._make(
            key,
            buffer=buffer,
            indices=indices,
            where=where,
            dtype=buffer.dtype,
            children=tuple([i for i in indices if isinstance(i, Expr)]),
        )

    @lazy
    def offset(self) -> Dim:
        """The row-major position of the element. An index that comes from data counts as 0."""
        pairs = zip(self.indices, self.buffer.strides, strict=True)
        return sym.total([i * step for i, step in pairs if not isinstance(i, Expr)])


@dataclass(frozen=True, eq=False, init=False)
class Apply(Expr):
    """Arithmetic. Integer division truncates, and gives 0 for a divisor of 0."""

    op: str
    dtype: str
    args: tuple[Expr, ...]

    def __new__(cls, op: str, dtype: str, args: tuple[Expr, ...]) -> Self:
        return interning.find(key := (op, dtype, args)) or cls._make(
            key, op=op, dtype=dtype, args=args, children=args
        )


def const(value: float, dtype: str) -> Const:
    if dtype in dtypes.FLOATS and value in (0, 1):
        return Const(dtype, float(value))
    if dtype in dtypes.FLOATS:
        with np.errstate(over="ignore"):
            return Const(dtype, float(np.array(value, np.float64).astype(dtypes.to_numpy(dtype))))
    if dtype == "bool":
        return Const(dtype, int(value != 0))
    bits = 8 * dtypes.itemsize(dtype)
    low = -(1 << bits - 1) if dtype in dtypes.SIGNED else 0
    return Const(dtype, (int(value) - low) % (1 << bits) + low)


def index(value: Dim) -> Expr:
    return const(value, "int64") if isinstance(value, int) else Index(value)


def undecided(conditions: Sequence[Dim], ranges: Ranges) -> tuple[Dim, ...] | None:
    """The conditions that may or may not hold, or None if one of them cannot."""
    left = dict.fromkeys([c for c in conditions if not sym.nonnegative(c, ranges)])
    return None if any(sym.negative(c, ranges) for c in left) else tuple(left)


def test(conditions: Sequence[Dim], ranges: Ranges = sym.NO_RANGES) -> Expr:  # noqa: PT028
    left = undecided(conditions, ranges)
    return Test(left) if left else const(left is not None, "bool")


def _alike(operands: Sequence[Operand]) -> tuple[Expr, ...]:
    dtype = next(x.dtype for x in operands if isinstance(x, Expr))
    return tuple(x if isinstance(x, Expr) else const(x, dtype) for x in operands)


def apply(op: str, *operands: Operand) -> Expr:
    args = _alike(operands)
    assert len({arg.dtype for arg in args}) == 1, f"{op} of {[arg.dtype for arg in args]}"
    return Apply(op, "bool" if op in COMPARISONS else args[0].dtype, args)


def select(condition: Expr, a: Operand, b: Operand) -> Expr:
    a, b = _alike((a, b))
    if isinstance(condition, Const):
        return a if condition.value else b
    return a if a is b else Apply("select", a.dtype, (condition, a, b))


def cast(x: Expr, dtype: str) -> Expr:
    """A conversion of value. Floats become integers by truncation, and saturate."""
    if x.dtype == dtype:
        return x
    if dtype == "bool":
        return apply("ne", x, 0)
    if isinstance(x, Const) and (x.dtype not in dtypes.FLOATS or dtype in dtypes.FLOATS):
        return const(x.value, dtype)
    widened = x.dtype == compute_dtype(dtype)
    if widened and isinstance(x, Apply) and x.op == "cast" and x.args[0].dtype == dtype:
        return x.args[0]
    if "float32" not in (x.dtype, dtype) and (x.dtype in HALVES or dtype in HALVES):
        x = cast(x, "float32")
    return Apply("cast", dtype, (x,))


def clamp(x: Expr, low: float, high: float) -> Expr:
    return apply("min", apply("max", x, low), high)


def product(a: Expr, b: Expr, dtype: str = "", bound: int = 0) -> Expr:
    """`a * b`. If given, `bound` clamps `b` to ±bound, and both are cast to `dtype`."""
    b = clamp(b, -bound, bound) if bound else b
    return cast(a, dtype) * cast(b, dtype) if dtype else a * b


def total(terms: Sequence[Expr], saturating: bool = False) -> Expr:
    """A sum. A saturating one clamps each pair of its terms to 16 bits, as some instructions do."""
    if saturating:
        pairs = zip(terms[::2], terms[1::2], strict=True)
        terms = [clamp(a + b, -(1 << 15), (1 << 15) - 1) for a, b in pairs]
    return sum(terms[1:], terms[0])


def byte_products(
    scalars: Sequence[Expr], words: Sequence[Expr], signed: bool, saturating: bool
) -> Expr:
    """The sum of int8 `scalars` times the bytes of int32 `words`, from the lowest byte up.

    A saturating sum clamps each pair of products to 16 bits, and adds up the pairs from the words'
    low halves in 16 bits, as it does those from the high halves.
    """

    def byte(word: Expr, n: int) -> Expr:
        if signed:
            return apply("shr", apply("shl", word, 24 - 8 * n), 24)
        return apply("shr", word, 8 * n) & 255

    terms = [cast(x, "int32") * byte(words[n // 4], n % 4) for n, x in enumerate(scalars)]
    if not saturating:
        return total(terms)
    pairs = [cast(total(terms[n : n + 2], True), "int16") for n in range(0, len(terms), 2)]
    return total([cast(total(pairs[half::2]), "int32") for half in range(2)])


def uncast(x: Expr) -> Expr:
    while isinstance(x, Apply) and x.op == "cast":
        x = x.args[0]
    return x


def bitcast(x: Expr, dtype: str) -> Expr:
    return Apply("bitcast", dtype, (x,))


HALVES = ("float16", "bfloat16")


def compute_dtype(dtype: str) -> str:
    """16-bit floats are a storage format: arithmetic on them is done in float32."""
    return "float32" if dtype in HALVES else dtype


MOST_ADDITIONS = 335
"""That one term of a float32 sum may go through. Each loses at most 2⁻²⁴, so all lose 2e-5."""


def total_dtype(dtype: str, additions: Dim) -> str:
    """The type to keep a running total in: float64 if it may take too many additions."""
    is_long = sym.bounds(additions)[1] > MOST_ADDITIONS
    return "float64" if is_long and dtype in dtypes.FLOATS else compute_dtype(dtype)


def widen(x: Expr) -> Expr:
    return cast(x, compute_dtype(x.dtype))


def identity(combiner: str, dtype: str) -> Const:
    """The value that a reduction starts from."""
    if combiner in ("add", "mul"):
        return const(combiner == "mul", dtype)
    if dtype in dtypes.FLOATS:
        return const(math.inf if combiner == "min" else -math.inf, dtype)
    if dtype == "bool":
        return const(combiner == "min", dtype)
    limits = np.iinfo(dtype)
    return const(limits.max if combiner == "min" else limits.min, dtype)


@lru_cache(maxsize=8192)
def walk(*roots: Expr) -> tuple[Expr, ...]:
    """Each node once, after its children."""
    if len(roots) == 1 and not roots[0].children:
        return roots
    order: list[Expr] = []
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(roots)]
    while stack:
        node, expanded = stack.pop()
        if expanded:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            if node.children:
                stack.append((node, True))
                stack += [(child, False) for child in reversed(node.children)]
            else:
                order.append(node)
    return tuple(order)


def loads(*roots: Expr) -> list[Load]:
    return [node for node in walk(*roots) if isinstance(node, Load)]


def function_calls(value: Expr) -> int:
    """How often an expression applies `exp`, `erf` and the like."""
    return sum(isinstance(x, Apply) and x.op in FLOAT_FUNCTIONS for x in walk(value))


def dims_of(node: Expr) -> tuple[Dim, ...]:
    """The index expressions in one node."""
    if isinstance(node, Load):
        return (*[i for i in node.indices if not isinstance(i, Expr)], *node.where)
    if isinstance(node, Test):
        return node.conditions
    return (node.value,) if isinstance(node, Index) else ()


def rewrite(root: Expr, leaf: Callable[[Expr], Expr]) -> Expr:
    """Rebuild an expression from the bottom up, with `leaf` applied to all but the arithmetic."""
    if not root.children:
        return leaf(root)
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        if type(node) is Apply:
            args = tuple([done[arg] for arg in node.args])
            if args == node.args:
                done[node] = node
            elif node.op == "select":
                done[node] = select(*args)
            elif node.op == "cast":
                done[node] = cast(args[0], node.dtype)
            else:
                done[node] = Apply(node.op, node.dtype, args)
        elif node.children and isinstance(node, Load):
            indices = tuple(done[i] if isinstance(i, Expr) else i for i in node.indices)
            done[node] = leaf(Load(node.buffer, indices, node.where))
        else:
            done[node] = leaf(node)
    return done[root]


def substitute(root: Expr, values: Mapping[str, Dim], ranges: Ranges = sym.NO_RANGES) -> Expr:
    """Replace index variables, and drop the conditions that `ranges` then decides."""

    def each(dims: Sequence[Dim]) -> list[Dim]:
        return [sym.substitute(dim, values, ranges) for dim in dims]

    def leaf(node: Expr) -> Expr:
        if isinstance(node, Load):
            if (where := node.where and undecided(each(node.where), ranges)) is None:
                return const(0, node.dtype)
            indices = [
                sym.substitute(i, values, ranges) if type(i) is sym.Sym else i for i in node.indices
            ]
            return Load(node.buffer, tuple(indices), where)
        if isinstance(node, Test):
            return test(each(node.conditions), ranges)
        return index(each([node.value])[0]) if isinstance(node, Index) else node

    return rewrite(root, leaf)


def replace_loads(root: Expr, replace: Callable[[Load], Expr]) -> Expr:
    return rewrite(root, lambda node: replace(node) if isinstance(node, Load) else node)


def guarded(root: Expr, conditions: Sequence[Dim]) -> Expr:
    """An expression whose loads give 0 unless each of the conditions is at least 0."""
    return replace_loads(root, lambda x: Load(x.buffer, x.indices, (*x.where, *conditions)))


def replace_nodes(root: Expr, new: Mapping[Expr, Expr]) -> Expr:
    """Replace whole subexpressions."""
    done: dict[Expr, Expr] = {}
    for node in walk(root):
        done[node] = new.get(node, node)
        if node not in new and isinstance(node, Apply):
            done[node] = Apply(node.op, node.dtype, tuple(done[arg] for arg in node.args))
        elif node not in new and isinstance(node, Load) and node.children:
            indices = tuple(done[i] if isinstance(i, Expr) else i for i in node.indices)
            done[node] = Load(node.buffer, indices, node.where)
    return done[root]


def element_of(target: Load, value: Expr, load: Load, ranges: Ranges) -> Expr:
    """Inline a store into a load: after `b[i] = a[i] + 1`, the load `b[j]` is `a[j] + 1`."""
    pairs = zip(dims_of(target), dims_of(load), strict=False)
    value = substitute(value, {name: i for axis, i in pairs if (name := sym.name_of(axis))}, ranges)
    if not load.where:
        return value
    value = guarded(value, load.where)
    return value if isinstance(value, Load) else select(Test(load.where), value, 0)
