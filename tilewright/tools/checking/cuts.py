"""The first nodes of a model, as a model of their own.

Making every value an output would stop all fusion, and so might hide a fault. So the graph is cut
after some node, and only the values that cross the cut are outputs.
"""

from collections.abc import Iterable, Mapping, Sequence

import onnx
from onnx import helper

from tilewright.dtypes import Array
from tilewright.frontend.model.loading import Source
from tilewright.frontend.model.ordering import reads

_SEQUENCE_MAP_OPSET = 17


def crossing(source: Source, nodes: Sequence[onnx.NodeProto], count: int) -> list[str]:
    """The results of the first `count` nodes that the other nodes read, or that are outputs."""
    needed = {name for node in nodes[count:] for name in reads(node)}
    needed.update(output.name for output in source.model.graph.output)
    made = (name for node in nodes[:count] if node.op_type != "Constant" for name in node.output)
    return [name for name in made if name in needed]


def model_of(source: Source, nodes: Sequence[onnx.NodeProto], outputs: Iterable[str]) -> Source:
    model = onnx.ModelProto()
    model.CopyFrom(source.model)
    del model.graph.node[:], model.graph.output[:], model.graph.value_info[:]
    model.graph.node.extend(nodes)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in outputs)
    return Source(model, source.path)


def as_tensor(name: str, kind: str, opset: int) -> list[onnx.NodeProto]:
    """Nodes whose last result shows a value that could not be an output of both runtimes.

    `kind` is its type in ONNX Runtime's words. There are no nodes for an ordinary tensor.
    """
    if kind.startswith(("tensor(float8", "tensor(bfloat16")):
        return [helper.make_node("Cast", [name], [f"{name} (as float)"], to=onnx.TensorProto.FLOAT)]
    if not kind.startswith("seq(tensor("):
        return []
    item, row, rows, joined = (f"{name} ({x})" for x in ("item", "row", "rows", "joined"))
    if opset < _SEQUENCE_MAP_OPSET:
        return [helper.make_node("ConcatFromSequence", [name], [joined], axis=0)]
    flatten = helper.make_node("Flatten", [item], [row], axis=0)
    code = onnx.TensorProto.DataType.Value(kind.removeprefix("seq(tensor(").rstrip(")").upper())
    taken, made = (helper.make_tensor_value_info(x, code, None) for x in (item, row))
    body = helper.make_graph([flatten], "row", [taken], [made])
    return [
        helper.make_node("SequenceMap", [name], [rows], body=body),
        helper.make_node("ConcatFromSequence", [rows], [joined], axis=1),
    ]


def with_one_rank(name: str) -> list[onnx.NodeProto]:
    """Two nodes, which give the elements and the shape of a tensor whose rank may vary."""
    return [
        helper.make_node("Flatten", [name], [f"{name} (elements)"], axis=0),
        helper.make_node("Shape", [name], [f"{name} (shape)"]),
    ]


def make_inputs(cut: Source, values: Mapping[str, Array]) -> None:
    """Turn some nodes' results into inputs. The nodes stay, since they may have other results."""
    graph = cut.model.graph
    for node in graph.node:
        node.output[:] = [f"{name} (replaced)" if name in values else name for name in node.output]
    for name, value in values.items():
        code = helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, code, value.shape))
