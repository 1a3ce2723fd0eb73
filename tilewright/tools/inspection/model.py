"""An ONNX model's interface, weights and operators, and whether it can be imported."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx
from onnx import TensorProto, helper
from xdsl.ir import SSAValue

from tilewright.dialects import relax
from tilewright.errors import Error
from tilewright.frontend import InputShapes, import_model
from tilewright.frontend.importer import operator_name, unsupported_operators
from tilewright.frontend.model.loading import load
from tilewright.frontend.model.ordering import initializer_names, subgraphs
from tilewright.onnx_files.inputs import FIRST_IR_WITH_DEFAULTS
from tilewright.tools.inspection.tensors import (
    Described,
    Weight,
    WeightSummary,
    open_dimensions,
    summarize_weights,
)

# Several of these share a byte in a file, though NumPy gives each its own.
_PACKED_BITS = {"int2": 2, "uint2": 2, "int4": 4, "uint4": 4, "float4_e2m1fn": 4}


@dataclass(frozen=True)
class ModelFacts:
    producer: str
    opsets: dict[str, int]
    inputs: tuple[Described, ...]
    initializer_inputs: tuple[Described, ...]
    """Inputs for which an initializer is the default. They are constants unless given a shape."""
    optional_inputs: tuple[str, ...]
    other_ranks: tuple[tuple[int, ...], ...]
    """If inputs declare no rank, the ranks of `inputs` in each further function."""
    outputs: tuple[Described, ...]
    """As inferred, or as declared if there is a `problem`."""
    open_dimensions: tuple[str, ...]
    weights: WeightSummary
    operators: dict[str, int]
    unsupported: dict[str, int]
    problem: str | None
    """Why the model cannot be imported."""


def _dtype(code: int) -> tuple[str, int]:
    """An element type's name, and its bits in a file."""
    if code == TensorProto.STRING:
        return "string", 0
    try:
        dtype = helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        return "unknown", 0
    return dtype.name, _PACKED_BITS.get(dtype.name, 8 * dtype.itemsize)


def _declared(value: onnx.ValueInfoProto) -> Described:
    own = value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    kind, tensor = own.WhichOneof("value"), own.tensor_type
    if kind != "tensor_type":
        return Described(value.name, (kind or "unknown").removesuffix("_type"), None)
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or "?"
        for dim in tensor.shape.dim
    )
    dtype, _ = _dtype(tensor.elem_type)
    return Described(value.name, dtype, shape if tensor.HasField("shape") else None)


def _inferred(names: Sequence[str], values: Sequence[SSAValue]) -> tuple[Described, ...]:
    return tuple(
        Described(name, dtype, tuple(dim if isinstance(dim, int) else str(dim) for dim in shape))
        for name, (shape, dtype) in zip(names, map(relax.tensor_of, values))
    )


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for node in graph.node:
        for inner in subgraphs(node):
            yield from _graphs(inner)


def _weight(name: str, tensor: TensorProto, shape: Iterable[int]) -> Weight:
    (dtype, bits), dims = _dtype(tensor.data_type), tuple(shape)
    elements = math.prod(dims)
    return Weight(name, dtype, dims, elements, (elements * bits + 7) // 8)


def _weights(graph: onnx.GraphProto) -> Iterator[Weight]:
    """Initializers, and the tensors of Constant nodes. None of their data is read."""
    yield from (_weight(x.name, x, x.dims) for x in graph.initializer)
    yield from (_weight(x.values.name, x.values, x.dims) for x in graph.sparse_initializer)
    for node in (x for x in graph.node if x.op_type == "Constant" and x.output):
        yield from (_weight(node.output[0], x.t, x.t.dims) for x in node.attribute if x.t.dims)


def inspect_model(path: Path, input_shapes: InputShapes) -> ModelFacts:
    source = load(path)
    model, graph = source.model, source.model.graph
    constants = initializer_names(graph) - input_shapes.keys()
    can_feed = constants if model.ir_version >= FIRST_IR_WITH_DEFAULTS else ()
    others: list[relax.FuncOp] = []
    inputs = tuple(_declared(x) for x in graph.input if x.name not in constants)
    outputs, unsupported, problem = tuple(map(_declared, graph.output)), Counter[str](), None
    try:
        unsupported = unsupported_operators(source)
        module = import_model(source, input_shapes)
        main, *others = (op for op in module.ops if isinstance(op, relax.FuncOp))
        inputs = _inferred(main.input_names.data, main.body.block.args)
        outputs = _inferred(main.output_names.data, main.returned)
    except Error as error:
        problem = str(error)
    graphs = list(_graphs(graph))
    return ModelFacts(
        f"{model.producer_name} {model.producer_version}".strip(),
        {x.domain or "ai.onnx": x.version for x in model.opset_import},
        inputs,
        tuple(_declared(x) for x in graph.input if x.name in can_feed),
        tuple(x.name for x in graph.input if x.type.HasField("optional_type")),
        tuple(tuple(len(relax.shape_of(x)) for x in each.body.block.args) for each in others),
        outputs,
        open_dimensions(inputs),
        summarize_weights([weight for each in graphs for weight in _weights(each)]),
        dict(Counter(operator_name(x) for each in graphs for x in each.node).most_common()),
        dict(unsupported.most_common()),
        problem,
    )
