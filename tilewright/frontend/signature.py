"""The types of a model's inputs. Those of outputs and inner values are inferred, never trusted."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import TypeAlias

import onnx

from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Names
from tilewright.errors import Error
from tilewright.frontend.model.limits import check_shape
from tilewright.frontend.model.loading import USE_THE_PROVIDER, dtype_name
from tilewright.frontend.model.ordering import initializer_names
from tilewright.onnx_files.inputs import NOT_NAMES

Shape: TypeAlias = Sequence[int | str | None]
InputShapes: TypeAlias = Mapping[str, Shape | None]
"""None leaves out an optional input."""


def _tensor_type(value: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor:
    """An optional input has the type of its element."""
    kind = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    if not kind.HasField("tensor_type"):
        raise Error(
            f"input {value.name!r} is not a tensor, and sequences and maps are not supported as "
            f"inputs; {USE_THE_PROVIDER}"
        )
    return kind.tensor_type


def _declared(value: onnx.ValueInfoProto) -> Shape | None:
    if not (tensor := _tensor_type(value)).HasField("shape"):
        return None
    dims = tensor.shape.dim
    names = [None if dim.dim_param in NOT_NAMES else dim.dim_param for dim in dims]
    return [
        d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else n
        for d, n in zip(dims, names, strict=True)
    ]


def _shapes(inputs: Sequence[onnx.ValueInfoProto], given: Mapping[str, Shape]) -> list[Shape]:
    declared = {value.name: _declared(value) for value in inputs}
    if repeated := [name for name, n in Counter(x.name for x in inputs).items() if n > 1]:
        raise Error(f"the model has more than one input named {repeated[0]!r}")
    sizes: dict[str, int] = {}
    for name, shape in given.items():
        if name not in declared:
            raise Error(
                f"input_shapes names {name!r}, but the inputs are {', '.join(map(repr, declared))}"
            )
        own = shape if declared[name] is None else declared[name] or ()
        pairs = list(zip(own, shape, strict=False))
        if len(own) != len(shape) or any(
            isinstance(a, int) and isinstance(b, int) and a != b for a, b in pairs
        ):
            raise Error(
                f"input_shapes gives {name!r} the shape {list(shape)}, "
                f"but the model's is {list(own)}"
            )
        sizes |= {a: b for a, b in pairs if isinstance(a, str) and isinstance(b, int)}
    shapes: list[Shape] = []
    for name, own in declared.items():
        if name in given:
            shapes.append(
                [
                    a if isinstance(a, int) else b
                    for a, b in zip(own or given[name], given[name], strict=True)
                ]
            )
        else:
            assert own is not None, "see `without_rank`"
            shapes.append([sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in own])
    return shapes


def _apart(shapes: Sequence[Shape]) -> list[Shape]:
    """Numbers the repeats of each name."""
    names = Names()
    return [[names.fresh(d, "~") if isinstance(d, str) else d for d in shape] for shape in shapes]


def left_out(graph: onnx.GraphProto, input_shapes: InputShapes) -> set[str]:
    """The optional inputs that the model is compiled without."""
    names = {name for name, shape in input_shapes.items() if shape is None}
    if others := names - {x.name for x in graph.input if x.type.HasField("optional_type")}:
        raise Error(
            f"input_shapes gives {min(others)!r} the shape None, but only an optional input can be "
            "left out; each dimension must be a size, a name or None"
        )
    return names


def without_rank(graph: onnx.GraphProto, input_shapes: InputShapes) -> list[str]:
    """The inputs that must be given a shape before `input_types` is called."""
    settled = initializer_names(graph) | input_shapes.keys()
    return [x.name for x in graph.input if x.name not in settled and _declared(x) is None]


def input_types(
    inputs: Sequence[onnx.ValueInfoProto],
    input_shapes: InputShapes,
    names: Names,
    equal_by_name: bool,
) -> list[Tensor]:
    given = {name: shape for name, shape in input_shapes.items() if shape is not None}
    shapes = _shapes(inputs, given) if equal_by_name else _apart(_shapes(inputs, given))
    # A leading % or ? marks another kind of variable.
    named = dict.fromkeys(dim for shape in shapes for dim in shape if isinstance(dim, str))
    symbols = {
        name: sym.var(names.fresh("_" * name.startswith(("%", "?")) + name)) for name in named
    }

    def dimension(dim: int | str | None) -> Dim:
        if dim is None:
            return sym.var(names.fresh("dim"))
        return symbols[dim] if isinstance(dim, str) else dim

    tensors: list[Tensor] = []
    for value, shape in zip(inputs, shapes, strict=True):
        owner, dims = f"input {value.name!r}", tuple(map(dimension, shape))
        check_shape(dims, owner)
        tensors.append(Tensor(dims, dtype_name(_tensor_type(value).elem_type, owner)))
    return tensors
