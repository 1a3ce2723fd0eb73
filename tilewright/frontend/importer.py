"""Walks an ONNX graph, and calls each node's operator to build a relax function."""

import inspect
from collections import Counter
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from functools import cache, partial

import onnx
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region
from xdsl.utils.exceptions import VerifyException

from tilewright.dialects import relax, tir
from tilewright.dialects.relax.structure import bare_symbols
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontend import functions
from tilewright.frontend.building.attribute_checks import check_attributes, check_names
from tilewright.frontend.building.bit_fields import NARROW_TYPES, NarrowTensor, as_bytes
from tilewright.frontend.building.node import OPERATORS, Fork, Node, Session, Task, Value
from tilewright.frontend.building.non_tensors import Absent, NonTensor, NotATensorError, describe
from tilewright.frontend.building.schemas import schema_of
from tilewright.frontend.building.ties import Ties, with_ties
from tilewright.frontend.forks import Forks
from tilewright.frontend.model.limits import check_shape
from tilewright.frontend.model.loading import FLOAT_CODES, Model, Source, load
from tilewright.frontend.model.ordering import initializer_names, needed_nodes, reads, subgraphs
from tilewright.frontend.signature import InputShapes, input_types, left_out
from tilewright.runtime.program.program import MODEL_PARAMS

_DEFAULT_DOMAINS = ("", "ai.onnx")
_OLDEST_OPSET, _NEWEST_OPSET = 7, 29

_signature = cache(inspect.signature)


def operator_name(node: onnx.NodeProto) -> str:
    """Its key in `OPERATORS`, which begins with the domain unless that is the default one."""
    return node.op_type if node.domain in _DEFAULT_DOMAINS else f"{node.domain}.{node.op_type}"


def _missing(source: Source, graph: onnx.GraphProto) -> Iterator[str]:
    for node in needed_nodes(graph):
        if (function := source.function_of(node)) is not None:
            yield from _missing(source, functions.as_called(function, node))
        elif (name := operator_name(node)) not in OPERATORS:
            yield name
        for inner in subgraphs(node):
            yield from _missing(source, inner)


def unsupported_operators(source: Source) -> Counter[str]:
    """The operators that the outputs need and Tilewright lacks, in subgraphs and functions too."""
    return Counter(_missing(source, source.model.graph))


def _is_unchanged_since(graph: onnx.GraphProto | onnx.FunctionProto, version: int) -> bool:
    """Whether each node means under an old opset what it does under the oldest supported one."""
    return all(
        onnx.defs.has(node.op_type, _OLDEST_OPSET)
        and onnx.defs.get_schema(node.op_type, _OLDEST_OPSET).since_version <= version
        and all(_is_unchanged_since(inner, version) for inner in subgraphs(node))
        for node in graph.node
        if node.domain in _DEFAULT_DOMAINS
    )


def _opset(owner: onnx.ModelProto | onnx.FunctionProto, default: int = 0) -> int:
    version = max(
        (x.version for x in owner.opset_import if x.domain in _DEFAULT_DOMAINS), default=default
    )
    body = owner.graph if isinstance(owner, onnx.ModelProto) else owner
    if version < _OLDEST_OPSET and _is_unchanged_since(body, version):
        return _OLDEST_OPSET
    if not _OLDEST_OPSET <= version <= _NEWEST_OPSET:
        raise Error(
            f"the model has opset {version}, but {_OLDEST_OPSET} to {_NEWEST_OPSET} are supported; "
            "convert it with onnx.version_converter"
        )
    return version


def _convert(node: Node, inputs: list[Value | None], resume: Task | None) -> list[Value]:
    if (function := node.session.source.function_of(node.proto)) is not None:
        check_names(node, functions.attribute_names(function), f"the function {function.name!r}")
        return functions.call(node, function, _opset(function, node.opset), inputs)
    check_attributes(node, operator := operator_name(node.proto))
    convert = OPERATORS[operator]
    while inputs and inputs[-1] is None:
        inputs.pop()
    try:
        arguments = _signature(convert).bind(node, *inputs).arguments
    except TypeError:
        node.fail(f"it cannot have {len(inputs)} inputs")
    for name, parameter in _signature(convert).parameters.items():
        given = arguments.get(name, ())
        several = parameter.kind is parameter.VAR_POSITIONAL
        if None in given if several else parameter.default is not None and given is None:
            node.fail(f"the input {name!r} is required")
    if (schema := schema_of(operator, node.opset)) and len(inputs) > schema.max_input:
        node.fail(f"it cannot have {len(inputs)} inputs at opset {node.opset}")
    try:
        results = resume(node) if resume else convert(node, *inputs)
    except (VerifyException, onnx.shape_inference.InferenceError) as error:
        node.fail(str(error))
    except NotATensorError as error:
        node.fail(f"it needs a tensor of a supported type, but is given {error}")
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        shapes = ", ".join(describe(x) for x in inputs if x is not None)
        raise Error(
            f"{node.label}: its attributes do not suit the inputs {shapes} ({error})"
        ) from error
    return [results] if isinstance(results, Value) else list(results)


def _import_node(node: Node, resume: Task | None = None) -> None:
    proto, scope = node.proto, node.scope
    if unknown := [name for name in proto.input if name and name not in scope]:
        node.fail(f"nothing produces its input {unknown[0]!r}")
    results = _convert(node, [scope[name] if name else None for name in proto.input], resume)
    if any(proto.output[len(results) :]):
        node.fail(f"only its first {len(results)} outputs are supported")
    for name, result in zip(proto.output, results, strict=False):
        scope[name] = result
        if not isinstance(result, NonTensor):
            check_shape(relax.shape_of(result), f"{node.label}: its result")
            scope[name] = node.with_short_dims(result)


def import_graph(
    session: Session, graph: onnx.GraphProto, block: Block, scope: MutableMapping[str, Value]
) -> list[Value]:
    """Append a graph whose inputs and outer values are in `scope`. Returns its outputs."""
    nodes = needed_nodes(graph)
    used = {name for proto in nodes for name in reads(proto)} | {x.name for x in graph.output}
    if graph is session.source.model.graph:
        used -= scope.keys()  # The initializers that are fed as inputs.
    for tensor in graph.initializer:
        if tensor.data_type in NARROW_TYPES and tensor.name in used:
            block.add_op(
                packed := session.constant(session.source.array(as_bytes(tensor)), tensor.name)
            )
            scope[tensor.name] = NarrowTensor(tensor, packed.result)
            used.remove(tensor.name)
    for name, array in session.source.initializers(graph, used):
        block.add_op(constant := session.constant(array, name))
        scope[name] = constant.result
    for position, proto in enumerate(nodes):
        node = Node(session, proto, block, scope)
        try:
            _import_node(node)
        except Fork as fork:
            session.squeezed |= Forks(node, _import_node).finish(graph, nodes[position:], fork)
            break
    if unknown := [output.name for output in graph.output if output.name not in scope]:
        raise Error(f"nothing produces the output {unknown[0]!r}")
    return [scope[output.name] for output in graph.output]


def _swappable_weights(source: Source) -> dict[str, Array]:
    """The initializers, less those that act as shapes, axes or exponents, which must be known."""
    graph = source.model.graph
    scales = {x for n in graph.node if n.op_type in ("Resize", "Upsample") for x in n.input[1:]}
    floats = {x.name for x in graph.initializer if x.data_type in FLOAT_CODES and x.dims}
    return dict(source.initializers(graph, floats - scales))


def _params_function(session: Session, weights: dict[str, Array]) -> relax.FuncOp:
    """A function that returns the weights which `main` takes, for `tw.detach_params`."""
    constants = [session.constant(array, name) for name, array in weights.items()]
    block = Block([*constants, relax.ReturnOp.make([constant.result for constant in constants])])
    return relax.FuncOp.make(
        regions=[Region(block)], sym_name=MODEL_PARAMS, output_names=[*weights]
    )


def import_model(
    model: Model | Source,
    input_shapes: InputShapes,
    keep_params_as_input: bool = False,
    trees: bool = False,
    equal_by_name: bool = True,
) -> ModuleOp:
    """A module whose function `main` is the model. For `trees`, see `tir.keep_trees`.

    Without `equal_by_name`, input dimensions of one name may differ, as `building/ties.py` says.
    """
    source = load(model)
    if missing := unsupported_operators(source):
        listed = ", ".join(f"{name} ({count}×)" for name, count in sorted(missing.items()))
        raise Error(f"the model uses operators that are not supported: {listed}")
    attempt = partial(_import, source, input_shapes, keep_params_as_input, trees)
    if not equal_by_name:
        # If the model imports only with its names held equal, they are. Any other error recurs.
        with suppress(Error):
            module, symbols = attempt(False, seen := Ties())
            ties = seen.chosen(symbols)
            return attempt(False, ties)[0] if ties.tied else module
    return attempt(True, Ties())[0]


def _import(
    source: Source,
    input_shapes: InputShapes,
    keep_params_as_input: bool,
    trees: bool,
    equal_by_name: bool,
    ties: Ties,
) -> tuple[ModuleOp, list[str]]:
    """The module, and the open dimensions of its inputs."""
    graph = source.model.graph
    constants = initializer_names(graph) - input_shapes.keys()
    absent = left_out(graph, input_shapes)
    inputs = [x for x in graph.input if x.name not in constants and x.name not in absent]
    swappable = _swappable_weights(source) if keep_params_as_input else {}
    weights = {name: array for name, array in swappable.items() if name in constants}

    module = ModuleOp([])
    if trees:
        tir.keep_trees(module)
    with relax.KernelTable(module) as kernels:
        session = Session(source, _opset(source.model), kernels, import_graph, ties)
        tensors = input_types(inputs, input_shapes, session.symbols, equal_by_name)
        tensors = [with_ties(tensor, ties.tied.get((), {})) for tensor in tensors]
        tensors += [relax.Tensor(x.shape, x.dtype.name) for x in weights.values()]
        names = [*(value.name for value in inputs), *weights]
        block = Block(arg_types=map(relax.TensorType, tensors))
        session.input_symbols = frozenset(bare_symbols(block.args))
        scope: dict[str, Value] = {name: Absent() for name in absent}
        scope.update(zip(names, block.args, strict=True))
        outputs = import_graph(session, graph, block, scope)
        for output, value in zip(graph.output, outputs, strict=True):
            if isinstance(value, NonTensor):
                raise Error(f"the output {output.name!r} is {value.what}; outputs must be tensors")
        block.add_op(relax.ReturnOp.make(outputs))
        function = relax.FuncOp.make(
            regions=[Region(block)],
            sym_name="main",
            input_names=names,
            output_names=[output.name for output in graph.output],
            weights=len(weights),
            squeezed=[session.squeezed.get(x.name, 0) for x in graph.output if session.squeezed],
        )
        module.body.block.add_op(function)
        # Shape arithmetic was folded during the import, which left its operations unused.
        relax.erase_unused(function)
        if keep_params_as_input:
            module.body.block.add_op(_params_function(session, weights))
    return module, list(dict.fromkeys(bare_symbols(block.args)))
