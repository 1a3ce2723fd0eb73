"""The steps that prepare a model's features: scaling, filling in, encoding and selecting."""

from collections.abc import Sequence

import numpy as np

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import dtype_of, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, expr
from tilewright.dtypes import Array
from tilewright.frontend.building.arguments import check_within, extremes, per_column
from tilewright.frontend.building.node import Node, Value, operator
from tilewright.frontend.operators.ml.attributes import numbers, refuse_strings, samples


def _per_feature(n: Node, name: str, x: Value) -> Value:
    """An attribute that has one value for all the features, or one for each."""
    values = n.constant(numbers(n, name, dtype_of(x)))
    return n.reshape(values, ()) if shape_of(values) == (1,) else per_column(n, values, x, name)


@operator("ai.onnx.ml.Scaler")
def scaler(n: Node, x: Value) -> Value:
    x = x if dtype_of(x) == "float64" else n.cast(x, "float32")
    x = n.apply("sub", x, _per_feature(n, "offset", x))
    return n.cast(n.apply("mul", x, _per_feature(n, "scale", x)), "float32")


@operator("ai.onnx.ml.Normalizer")
def normalizer(n: Node, x: Value) -> Value:
    kind, rows = n.choice("norm", "MAX", "L1", "L2"), samples(n, x, "float32")
    terms = n.apply("mul", rows, rows) if kind == "L2" else rows
    terms = n.apply("abs", terms) if kind == "L1" else terms
    if kind == "MAX":  # As in ONNX Runtime, a NaN does not count.
        lowest = float(np.finfo(np.float32).min)
        terms = n.apply("where", n.apply("lt", lowest, terms), terms, lowest)
    norm = n.emit(relax.ReduceOp, terms, axes=[1], combiner="max" if kind == "MAX" else "add")
    norm = n.apply("sqrt", norm) if kind == "L2" else norm
    y = n.apply("div", rows, n.apply("where", n.apply("eq", norm, 0), 1, norm))
    return n.reshape(y, shape_of(x))


@operator("ai.onnx.ml.Binarizer")
def binarizer(n: Node, x: Value) -> Value:
    wide = x if dtype_of(x) in dtypes.FLOATS else n.cast(x, "float64")
    return n.cast(n.apply("lt", n.attr("threshold", 0.0), wide), dtype_of(x))


@operator("ai.onnx.ml.Imputer")
def imputer(n: Node, x: Value) -> Value:
    kind = "float" if dtype_of(x) in dtypes.FLOATS else "int64"
    marker = n.attr(f"replaced_value_{kind}", 0)
    is_missing = n.apply("isnan", x) if np.isnan(marker) else n.apply("eq", x, marker)
    return n.apply("where", is_missing, _per_feature(n, f"imputed_value_{kind}s", x), x)


@operator("ai.onnx.ml.ArrayFeatureExtractor")
def array_feature_extractor(n: Node, x: Value, indices: Value) -> Value:
    x = n.with_rank(x, max(len(shape_of(x)), 2))
    indices = n.reshape(indices, [tensor_of(indices).size])
    check_within(n, indices, shape_of(x)[-1] - 1, "an index")
    return n.emit(relax.TakeOp, x, indices, axis=len(shape_of(x)) - 1)


@operator("ai.onnx.ml.FeatureVectorizer")
def feature_vectorizer(n: Node, first: Value, *others: Value) -> Value:
    """Each input is cut, or padded with zeros, to its width."""
    widths: list[int] = numbers(n, "inputdimensions", "int64", len(others) + 1).tolist()
    rows, parts = shape_of(n.with_rank(first, max(len(shape_of(first)), 2)))[0], list[Value]()
    for x, width in zip((first, *others), n.sizes(widths, "inputdimensions")):
        own, *rest = shape_of(n.with_rank(x, max(len(shape_of(x)), 2)))
        x = n.reshape(n.cast(x, "float32"), (own, length := sym.product(rest)))
        x = n.slice(n.conform(x, (rows, length), "an input"), 1, 0, sym.minimum(length, width))
        zero, after = n.scalar(0, "float32"), [0, width - shape_of(x)[1]]
        parts.append(n.emit(relax.PadOp, x, zero, before=[0, 0], after=after))
    return n.emit(relax.ConcatOp, *parts, axis=1)


def _looked_up(n: Node, x: Value, keys: Array, values: Array, default: Array) -> Value:
    """The value of each element's key, by bisection. The last of equal keys wins, NaN included."""
    order = np.argsort(keys, kind="stable")  # NaN sorts last.
    table, count = np.append(values[order], default.astype(values.dtype)), len(keys)
    place_of_nan = count - int(np.isnan(keys).any())

    def element(i: Sequence[Dim], x: Buffer, keys: Buffer, table: Buffer) -> Expr:
        found = expr.index(0)
        for bit in reversed(range((count - 1).bit_length())):
            probe = expr.apply("min", found + (1 << bit), count - 1)
            found = expr.select(keys[probe] <= x[i], probe, found)
        found = expr.select(expr.apply("eq", keys[found], x[i]), found, count)
        return table[expr.select(expr.apply("ne", x[i], x[i]), place_of_nan, found)]

    tables = n.constant(keys[order]), n.constant(table)
    return n.compute(shape_of(x), table.dtype.name, element, x, *tables)


def _encoder_list(n: Node, stem: str) -> Array:
    if (tensor := n.attr(f"{stem}_tensor", None)) is not None:
        return tensor.ravel()
    floats = numbers(n, f"{stem}_floats", "float32")
    return floats if floats.size else numbers(n, f"{stem}_int64s", "int64")


@operator("ai.onnx.ml.LabelEncoder")
def label_encoder(n: Node, x: Value) -> Value:
    refuse_strings(n)
    keys, values = _encoder_list(n, "keys"), _encoder_list(n, "values")
    if not keys.size or len(keys) != len(values) or keys.dtype.name != dtype_of(x):
        n.fail(f"it needs keys of the input's type, {dtype_of(x)}, and a value for each")
    is_float = values.dtype.name in dtypes.FLOATS
    default = n.attr("default_float", -0.0) if is_float else n.attr("default_int64", -1)
    return _looked_up(n, x, keys, values, np.reshape(n.attr("default_tensor", default), 1))


@operator("ai.onnx.ml.OneHotEncoder")
def one_hot_encoder(n: Node, x: Value) -> Value:
    refuse_strings(n)
    categories = np.array(n.attr("cats_int64s"), np.int64)
    column = n.reshape(n.cast(x, "int64"), (*shape_of(x), 1))
    hot = n.apply("eq", column, n.constant(categories))
    if not n.attr("zeros", 1):
        known = n.emit(relax.ReduceOp, hot, axes=[len(shape_of(x))], combiner="max")
        all_known = sym.at_least(extremes(n, known)[0], 1)
        n.check(all_known, "a value is in no category, and the attribute 'zeros' is 0")
    return n.cast(hot, "float32")
