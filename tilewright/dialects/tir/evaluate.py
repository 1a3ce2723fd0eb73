"""Runs a kernel's blocks at compile time, for constant folding.

Arrays of Python objects hold symbolic integers, so shape arithmetic folds by the same definitions.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilewright import dtypes
from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import expr
from tilewright.dialects.tir.expr import Apply, Buffer, Const, Expr, Index, Load, Test
from tilewright.dialects.tir.lazy import lazy
from tilewright.dialects.tir.stmt import Alloc, Block, Kernel
from tilewright.dtypes import Array
from tilewright.runtime.host.threads import in_parallel

# Points evaluated at once, which bounds the temporaries when a large weight is packed.
_CHUNK = 1 << 18
_FEWEST_CHUNKS = 4  # An axis that is shorter would give chunks too large for that.
LONGEST_DIM = 24
"""The most atoms in a symbolic integer that is folded. Proofs about longer ones take too long."""


class NotConstant(Exception):
    """The value cannot be known before the model runs."""


def _divide(a: Array, b: Array) -> Array:
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, (a - np.fmod(a, b)) // b).astype(a.dtype)


def _multiply_add(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


def _cast(x: Array, dtype: str) -> Array:
    if x.dtype.kind == "f" and dtype in dtypes.INTEGERS:
        limits = np.iinfo(dtype)
        inside = np.nan_to_num(x, nan=0).astype(dtype)
        inside = np.where(x >= limits.max, np.array(limits.max, dtype), inside)
        return np.where(x <= limits.min, np.array(limits.min, dtype), inside)
    return x.astype(dtypes.to_numpy(dtype))


_NUMERIC: dict[str, Callable[..., Any]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "rem": np.fmod,
    "max": np.maximum, "min": np.minimum, "maxnum": np.fmax, "neg": np.negative, "pow": np.power,
    "and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor,
    "shl": np.left_shift, "shr": np.right_shift,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal,
    "select": np.where, "roundeven": np.rint, "fma": _multiply_add,
    "erf": np.vectorize(math.erf, otypes=[np.float64]),
}  # fmt: skip


def _truncated(a: Dim, b: Dim) -> Dim:
    if not sym.nonnegative(b):
        raise NotConstant
    return sym.maximum(a, 0) // b - sym.maximum(-a, 0) // b


def _magnitude(a: Dim) -> Dim:
    return sym.maximum(a, -a)


_SYMBOLIC: dict[str, Callable[[Dim, Dim], Dim] | Callable[..., Dim]] = {
    "add": lambda a, b: a + b,
    "sub": lambda a, b: a - b,
    "mul": lambda a, b: a * b,
    "div": _truncated,
    "rem": lambda a, b: a - b * _truncated(a, b),
    "max": sym.maximum,
    "min": sym.minimum,
    "abs": _magnitude,
    "eq": sym.equal,
    "ne": lambda a, b: 1 - sym.equal(a, b),
    "lt": lambda a, b: 1 - sym.at_least(a, b),
    "le": lambda a, b: sym.at_least(b, a),
    "select": sym.select,
}
_SYMBOLIC_BOOL: dict[str, Callable[[Dim, Dim], Dim]] = {
    "and": sym.minimum,
    "or": sym.maximum,
    "xor": lambda a, b: a + b - 2 * a * b,
}


def symbolic_array(values: Sequence[Dim], shape: Sequence[int]) -> Array:
    array = np.empty(len(values), object)
    array[:] = values
    return array.reshape(shape)


def _short(dim: Dim) -> Dim:
    if sym.length(dim) > LONGEST_DIM:
        raise NotConstant
    return dim


def _symbolic(function: Callable[..., Dim], args: Sequence[Array]) -> Array:
    arrays = np.broadcast_arrays(*args)
    columns = [[x if isinstance(x, sym.Sym) else int(x) for x in array.flat] for array in arrays]
    values = [_short(function(*row)) for row in zip(*columns, strict=True)]
    return symbolic_array(values, arrays[0].shape)


def settle(array: Array, dtype: str) -> Array:
    """Convert an array of symbolic integers to `dtype`, if all its elements are constants."""
    if array.dtype == object and not any(isinstance(x, sym.Sym) for x in array.flat):
        return array.astype(np.int64).astype(dtypes.to_numpy(dtype))
    return array


def _apply(node: Apply, args: Sequence[Array]) -> Array:
    if any(arg.dtype == object for arg in args):
        function = (_SYMBOLIC | _SYMBOLIC_BOOL if node.dtype == "bool" else _SYMBOLIC).get(node.op)
        if node.dtype not in ("int32", "int64", "bool") or not (function or node.op == "cast"):
            raise NotConstant
        return settle(_symbolic(function, args), node.dtype) if function else args[0]
    if node.op == "cast":
        return _cast(args[0], node.dtype)
    dtype = dtypes.to_numpy(node.dtype)
    if node.op == "bitcast":
        return args[0].view(dtype)
    return np.asarray((_NUMERIC.get(node.op) or getattr(np, node.op))(*args), dtype)


@lru_cache(maxsize=512)
def _walked(
    access: Load, strides: tuple[int, ...], names: tuple[str, ...]
) -> tuple[tuple[slice, ...], list[int]] | None:
    """Where an access starts in an array, and its step in bytes along each axis, if it has one."""
    pairs = zip(expr.dims_of(access), strides, strict=True)
    position = sym.total(index * step for index, step in pairs)
    steps = [sym.stride(position, name) for name in names]
    if not sym.variables(position).issubset(names) or None in steps:
        return None
    first = (sym.substitute(index, dict.fromkeys(names, 0)) for index in expr.dims_of(access))
    return tuple(slice(index, None) for index in first), [sym.constant_term(x or 0) for x in steps]


@lru_cache(maxsize=512)
def _shifted(root: Expr, box: tuple[tuple[str, int], ...], first: int) -> Expr:
    """An expression over a box that starts at `first` on its first axis."""
    return expr.substitute(root, {name: sym.var(name) + first for name, _ in box[:1]}, dict(box))


class _Grid:
    """The points of a box of axes. Values over it broadcast along the axes that they ignore."""

    def __init__(self, extents: Mapping[str, int], arrays: Mapping[Buffer, Array]) -> None:
        self.extents, self.arrays = extents, arrays

    @lazy
    def points(self) -> dict[str, Array]:
        indices = np.indices(tuple(self.extents.values()), sparse=True)
        return dict(zip(self.extents, indices, strict=True))

    def dim(self, e: Dim) -> Array:
        if not sym.variables(e) <= self.points.keys():
            names = sorted(sym.variables(e) & self.points.keys())
            if not names:
                return symbolic_array([e], ())
            at: Callable[..., Dim] = lambda *i: sym.substitute(e, dict(zip(names, i, strict=True)))  # noqa: E731
            return _symbolic(at, [self.points[name] for name in names])
        terms = (
            reduce(np.multiply, map(self._atom, monomial), np.int64(c))
            for monomial, c in sym.terms_of(e).items()
        )
        return np.asarray(sum(terms, np.int64(0)))

    def _atom(self, atom: sym.Atom) -> Array:
        if atom.kind == "var":
            return self.points[atom.name]
        function = {"floordiv": np.floor_divide, "min": np.minimum, "max": np.maximum}[atom.kind]
        return function(*map(self.dim, atom.args))

    def numbers(self, values: Array) -> Array:
        if (values := settle(values, "int64")).dtype == object:
            raise NotConstant
        return values

    def test(self, conditions: Sequence[Dim]) -> Array:
        return np.asarray(
            reduce(np.logical_and, (self.numbers(self.dim(c)) >= 0 for c in conditions))
        )

    def window(self, access: Load) -> Array | None:
        """The accessed elements as a strided view, which is far quicker than fancy indexing."""
        array = self.arrays[access.buffer]
        if access.where or access.children or array.dtype == object or array.size == 0:
            return None
        if (found := _walked(access, array.strides, tuple(self.extents))) is None:
            return None
        corner, steps = array[(*found[0], ...)], found[1]
        shape = [n if step else 1 for n, step in zip(self.extents.values(), steps, strict=True)]
        # NumPy's striding loses extension types such as bfloat16, so go through plain integers.
        raw: Any = corner.view(f"u{array.itemsize}")
        return as_strided(raw, shape, steps).view(array.dtype)

    def load(self, node: Load, done: Mapping[Expr, Array]) -> Array:
        if (view := self.window(node)) is not None:
            return view
        array = self.arrays[node.buffer]
        if array.size == 0:
            return np.zeros((), array.dtype)
        indices = (
            self.numbers(done[i] if isinstance(i, Expr) else self.dim(i)) for i in node.indices
        )
        inside = tuple(np.clip(i, 0, n - 1) for i, n in zip(indices, array.shape, strict=True))
        values = np.asarray(array[inside], array.dtype)
        return (
            np.where(self.test(node.where), values, np.zeros((), array.dtype))
            if node.where
            else values
        )

    def value(self, root: Expr) -> Array:
        done: dict[Expr, Array] = {}
        last_user = {child: node for node in expr.walk(root) for child in node.children}
        for node in expr.walk(root):
            match node:
                case Const():
                    done[node] = np.array(node.value, dtypes.to_numpy(node.dtype))
                case Index():
                    done[node] = self.dim(node.value)
                case Test():
                    done[node] = self.test(node.conditions)
                case Load():
                    done[node] = settle(self.load(node, done), node.dtype)
                case _:
                    assert isinstance(node, Apply)
                    done[node] = _apply(node, [done[arg] for arg in node.args])
            for child in node.children:  # The next array can then have its memory, still in cache.
                if last_user[child] is node:
                    done.pop(child, None)
        return done[root]


def _static(dims: Sequence[Dim]) -> tuple[int, ...]:
    if sym.variables(*dims):
        raise NotConstant
    return tuple(map(sym.constant_term, dims))


def is_float_product(block: Block) -> bool:
    """Whether a block sums products of floats, which NumPy does without storing each product."""
    factors = block.store.factors
    return (
        bool(factors)
        and factors[0].dtype in ("float32", "float64")
        and all(
            isinstance(x, Load) and not (x.children or x.where) and block.is_affine(x)
            for x in factors
        )
    )


def _matrix_products(a: Array, b: Array) -> Array:
    """The sums of `a * b` over the last axis, as a batch of matrix products.

    Each operand gives the matrices only the longest axis that the other lacks. One product over all
    axes would often be large enough for BLAS to start threads of its own, beyond our limit.
    """

    def own_axis(x: Array, other: Array, otherwise: int) -> int:
        own = [n for n in range(x.ndim - 1) if x.shape[n] > other.shape[n] == 1]
        return max(own, key=x.shape.__getitem__, default=otherwise)

    a, b = a[None, None], b[None, None]  # For an operand that has no axis of its own.
    row, column = own_axis(a, b, 0), own_axis(b, a, 1)
    if a.shape[row] > b.shape[column]:  # Long rows of results are quicker to copy.
        a, b, row, column = b, a, column, row
    left, right = a[..., None, :].swapaxes(row, -2), b[..., None].swapaxes(column, -1)
    return (left @ right).swapaxes(row, -2).swapaxes(column, -1)[0, 0, ..., 0, 0]


def _contract(factors: Sequence[Array], shape: Sequence[int], spatial: int, dtype: str) -> Array:
    """The sums of products over the axes from `spatial` on, which stay with extent 1."""
    full = (x.reshape(x.shape or (1,) * len(shape)) for x in factors)
    a, b = (np.broadcast_to(x, (*x.shape[:spatial], *shape[spatial:])) for x in full)
    if a.shape == b.shape:  # No element is used twice, so copying them for BLAS would not pay.
        axes = list(range(len(shape)))
        sums: Array = np.einsum(a, axes, b, axes, axes[:spatial], dtype=dtypes.to_numpy(dtype))
    else:
        terms = math.prod(shape[spatial:])
        a, b = (x.astype(dtype, copy=False).reshape(*x.shape[:spatial], terms) for x in (a, b))
        sums = _matrix_products(a, b)
    return np.broadcast_to(sums, shape[:spatial])[(..., *[None] * (len(shape) - spatial))]


def _run_box(block: Block, box: Mapping[str, int], first: int, arrays: dict[Buffer, Array]) -> None:
    """Run the part of a block that starts at `first` on its first axis."""
    store, grid = block.store, _Grid(box, arrays)
    root, shape = _shifted(store.value, tuple(box.items()), first), tuple(box.values())
    reduced = tuple(range(len(block.spatial), len(box)))
    terms = math.prod(shape[len(block.spatial) :])
    running = expr.total_dtype(root.dtype, terms) if store.combiner == "add" else root.dtype
    if is_float_product(block):
        factors = list(map(grid.value, root.children))
        value, reduced = _contract(factors, shape, len(block.spatial), running), ()
    else:
        value = np.broadcast_to(grid.value(expr.cast(root, running)), shape)
    if reduced:
        assert store.combiner is not None
        start = expr.identity(store.combiner, store.buffer.dtype).value
        combine: Any = _NUMERIC[store.combiner]
        if value.dtype == object:
            step: Callable[[Dim, Dim], Dim] = _SYMBOLIC[store.combiner]
            combine = np.frompyfunc(lambda a, b: _short(step(a, b)), 2, 1)  # pyright: ignore[reportUnknownLambdaType, reportUnknownArgumentType]
        for axis in reduced:
            value = combine.reduce(value, axis, value.dtype, keepdims=True, initial=start)
    if value.dtype == object:
        arrays[store.buffer] = arrays[store.buffer].astype(object)
    target = _shifted(store.target, tuple(box.items()), first)
    assert isinstance(target, Load)
    if (view := grid.window(target)) is not None:
        view[...] = value
    elif target.indices:
        indices = np.broadcast_arrays(*map(grid.dim, expr.dims_of(target)), value)
        *places, elements = (array.reshape(-1) for array in indices)
        arrays[store.buffer][tuple(places)] = elements
    else:
        arrays[store.buffer][...] = value.reshape(())


def _axis_to_cut(block: Block, box: Mapping[str, int]) -> str:
    """A padded axis if there is a long one, since all chunks but the last are then plain copies."""
    guarded = sym.variables(*(x for load in block.store.loads for x in load.where))
    names = [axis.name for axis in block.spatial]
    return next((x for x in names if x in guarded and box[x] >= _FEWEST_CHUNKS), names[0])


def _run(block: Block, arrays: dict[Buffer, Array]) -> None:
    axes = sorted(block.axes, key=lambda axis: axis.reduce)
    box = dict(zip((a.name for a in axes), _static([a.extent for a in axes]), strict=True))
    if any(box[axis.name] == 0 for axis in block.spatial):
        return
    if not block.spatial:
        _run_box(block, box, 0, arrays)
        return
    held = block.spatial if is_float_product(block) else axes
    chunks = math.ceil(max(1, math.prod(box[axis.name] for axis in held)) / _CHUNK)
    name = _axis_to_cut(block, box) if chunks > 1 else axes[0].name
    box = {name: (extent := box[name])} | box
    step = math.ceil(extent / chunks)

    def run_from(first: int) -> None:
        _run_box(block, box | {name: min(step, extent - first)}, first, arrays)

    in_parallel(run_from, range(0, extent, step))


def as_view(kernel: Kernel, inputs: Sequence[Array]) -> Array | None:
    """The result with no copy made, if the kernel only rearranges one input."""
    match kernel.body:
        case (Block(axes=axes, store=store),) if isinstance(store.value, Load) and axes:
            shape = _static(store.buffer.shape)
            plain = [index for index in store.indices if index != 0] == [a.var for a in axes]
            extents = _static([axis.extent for axis in axes])
            if plain and 0 < math.prod(extents) == math.prod(shape):
                box = dict(zip((axis.name for axis in axes), extents, strict=True))
                arrays = dict(zip(kernel.params, inputs, strict=False))
                view = _Grid(box, arrays).window(store.value)
                return None if view is None else np.broadcast_to(view, extents).reshape(shape)
        case _:
            pass
    return None


def evaluate(
    kernel: Kernel,
    inputs: Sequence[Array],
    allocate: Callable[[tuple[int, ...], np.dtype[Any]], Array] = np.zeros,
) -> list[Array]:
    """The values of the parameters after `inputs`. Raises `NotConstant` if they cannot be had."""
    arrays = dict(zip(kernel.params, inputs, strict=False))
    outputs = kernel.params[len(inputs) :]
    for output in outputs:
        arrays[output] = allocate(_static(output.shape), dtypes.to_numpy(output.dtype))
    with np.errstate(all="ignore"):
        for stmt in kernel.body:
            if isinstance(stmt, Alloc):
                buffer = stmt.buffer
                arrays[buffer] = np.zeros(_static(buffer.shape), dtypes.to_numpy(buffer.dtype))
            elif isinstance(stmt, Block):
                _run(stmt, arrays)
            else:
                raise NotConstant
    return [settle(arrays[output], output.dtype) for output in outputs]
