"""Divides a graph between Tilewright and ONNX Runtime.

A *part* is a set of nodes that becomes one compiled function. No path may leave a part and come
back into it, since the part would then wait for its own result.
"""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import onnx

from tilewright.errors import Error
from tilewright.frontend.importer import operator_name, unsupported_operators
from tilewright.frontend.model.loading import Source, dtype_name, load
from tilewright.frontend.model.ordering import initializer_names, reads, subgraphs
from tilewright.ort.provider.inner_shapes import derived_values, opened, trusted
from tilewright.ort.provider.patch import NAME

# Between ONNX Runtime's nodes, a part costs a compile, a call and its own copies of reshaped
# tensors. That pays if it has a product or a loop, or enough other arithmetic for fusion to help.
_HEAVY = re.compile(r"Conv|MatMul|Gemm|Einsum|Attention|LSTM|GRU|RNN|Tree|SVM|^Linear|^Loop|^Scan")
_NO_ARITHMETIC = re.compile(
    r"Cast|Concat|Constant.*|Dropout|Expand|Flatten|Gather|Identity|Range|Reshape|Shape|Size|"
    r"Slice|Split|Squeeze|Unsqueeze"
)
_FEWEST_TO_FUSE = 4


@dataclass(frozen=True)
class Part:
    nodes: tuple[int, ...]
    """Positions in the graph."""
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def _weight(node: onnx.NodeProto) -> int:
    """How much a node adds to a part's worth, in nodes that fusion could merge."""
    inner = (x for a in node.attribute for x in a.g.node)
    if _HEAVY.search(node.op_type):
        return _FEWEST_TO_FUSE
    return sum(map(_weight, inner)) + (not _NO_ARITHMETIC.fullmatch(node.op_type))


def _inner_values(node: onnx.NodeProto) -> Iterator[onnx.ValueInfoProto]:
    for body in subgraphs(node):
        yield from body.value_info
        yield from (value for inner in body.node for value in _inner_values(inner))


class Division:
    """The graph must be as `native/graph.c` writes it. `shaped` are inputs with a given shape."""

    def __init__(self, source: Source, shaped: Iterable[str] = (), is_body: bool = False) -> None:
        self._source, graph = source, source.model.graph
        self._is_body = is_body
        self.nodes = list(graph.node)
        self.left: dict[int, str] = {}
        """The nodes that stay with ONNX Runtime, each with the reason."""
        self.compiled: dict[str, Sequence[object]] = {}
        """The shapes of the results of those parts that have been compiled so far."""
        self.types = {value.name: value.type for value in graph.value_info}
        self._shaped = set(shaped)
        self._refused = {value.name: value for value in graph.value_info if value.doc_string}
        self._constants = initializer_names(graph)
        self._outputs = {value.name for value in graph.output}
        self._reads = [tuple(dict.fromkeys(reads(node))) for node in self.nodes]
        self._makers = {x: n for n, node in enumerate(self.nodes) for x in node.output if x}
        self._readers: dict[str, list[int]] = {}
        for position, names in enumerate(self._reads):
            for name in names:
                self._readers.setdefault(name, []).append(position)
        for position, node in enumerate(self.nodes):
            if reason := node.doc_string or self._obstacle(position):
                self.left[position] = reason

    def parts(self) -> list[Part]:
        """The parts that the nodes which are not `left` make. This may leave more of them."""
        while True:
            count = len(self.left)
            parts = list(self._grouped(self._stages()))
            for part in parts:
                self._leave_borders(part)
            if len(self.left) == count:
                for part in parts:
                    self._leave_if_scrap(part)
            if len(self.left) == count:
                return parts

    def part_of(self, nodes: Sequence[int]) -> Part:
        members = set(nodes)
        made = [name for position in nodes for name in self.nodes[position].output if name]
        own = self._constants.union(made)
        inputs = dict.fromkeys(x for n in nodes for x in self._reads[n] if x not in own)
        outputs = (
            name
            for name in made
            if name in self._outputs or not members.issuperset(self._readers.get(name, ()))
        )
        return Part(tuple(nodes), tuple(inputs), tuple(outputs))

    def is_checked(self, name: str) -> bool:
        """Whether ONNX Runtime refuses a run in which a value lacks the shape that a part expects.

        It checks only a model's inputs, and not even those if they are declared as scalars.
        """
        is_input = not (self._is_body or name in self._makers or name in self._shaped)
        return is_input and bool(self.types[name].tensor_type.shape.dim)

    def source_of(self, part: Part, with_shapes: bool = True) -> Source:
        """The part as a model of its own. Without `with_shapes`, its inputs declare no rank."""
        whole = self._source.model
        model = onnx.ModelProto(ir_version=whole.ir_version, opset_import=whole.opset_import)
        used = {name for position in part.nodes for name in self._reads[position]}
        model.graph.node.extend(self.nodes[position] for position in part.nodes)
        model.graph.initializer.extend(x for x in whole.graph.initializer if x.name in used)
        model.graph.input.extend(self._declared(part.inputs, with_shapes))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in part.outputs)
        return replace(self._source, model=load(model).model)

    def _declared(self, names: Sequence[str], with_shapes: bool) -> list[onnx.ValueInfoProto]:
        values = [onnx.ValueInfoProto(name=name, type=self.types[name]) for name in names]
        if not with_shapes:
            for value in values:
                value.type.tensor_type.ClearField("shape")
            return values
        if self._is_body:  # A loop's state may grow, while its declared shape is the first turn's.
            return [*map(opened, values)]
        if self._makers.keys().isdisjoint(names):
            return values
        derived = derived_values(self._source.model, self.compiled)
        return [trusted(x, derived[x.name]) if x.name in self._makers else x for x in values]

    def _obstacle(self, position: int) -> str | None:
        """Why a node cannot be compiled, whatever its neighbours are."""
        node, names = self.nodes[position], self._reads[position]
        if not all(isinstance(name, str) for name in (*names, *node.output)):  # pyright: ignore
            return "it uses a name that is not UTF-8"
        for value in (
            *(self._refused[x] for x in names if x in self._refused),
            *_inner_values(node),
        ):
            if value.doc_string:
                return f"it reads {value.name!r}, which {value.doc_string}"
        alone = onnx.GraphProto(node=[node], output=[{"name": x} for x in node.output if x])
        if missing := unsupported_operators(Source(onnx.ModelProto(graph=alone), None)):
            inside = "" if operator_name(node) in missing else ", which it contains,"
            # A body may have our own parts already, but only since something else is missing.
            cause = min(missing, key=lambda name: (name.startswith(NAME), name))
            return f"the operator {cause}{inside} is not supported"
        types = (self.types.get(name, onnx.TypeProto()) for name in (*names, *node.output))
        if any(x.tensor_type.elem_type == onnx.TensorProto.STRING for x in types):
            return "it works on strings"
        return None

    def _cannot_cross(self, name: str, into_part: bool) -> str | None:
        """Why a value cannot pass between ONNX Runtime and a part."""
        if not (kind := self.types[name]).HasField("tensor_type"):
            return f"{name!r} is not a tensor"
        try:
            dtype_name(kind.tensor_type.elem_type, repr(name))
        except Error as error:
            return str(error)
        if into_part and not kind.tensor_type.HasField("shape") and name not in self._shaped:
            return f"ONNX Runtime does not know the rank of {name!r}"
        return None

    def _stages(self) -> list[int]:
        """For each node, the most times that a path to it passes from our nodes to the others."""
        stages: list[int] = []
        only_weights: set[int] = set()
        for position, names in enumerate(self._reads):
            variable = [name for name in names if name not in self._constants]
            # Leaving one node often leaves a chain of them, which is all found in this one pass.
            for name in variable:
                foreign = name not in self._makers or self._makers[name] in self.left
                if foreign and (reason := self._cannot_cross(name, into_part=True)):
                    self.left.setdefault(position, reason)
            makers = [self._makers[name] for name in variable if name in self._makers]
            is_left = position in self.left
            after = (stages[x] + (is_left and x not in self.left) for x in makers)
            stages.append(max(after, default=0))
            if not is_left and len(makers) == len(variable) and only_weights.issuperset(makers):
                only_weights.add(position)
        # What is computed from weights alone, as by DequantizeLinear, goes with its readers.
        for position in sorted(only_weights, reverse=True):
            readers = [x for y in self.nodes[position].output for x in self._readers.get(y, ())]
            if readers and all(x in self.left for x in readers):
                self.left[position] = "only nodes that are left use its result"
            elif readers:
                stages[position] = min(stages[x] - (x in self.left) for x in readers)
        return stages

    def _grouped(self, stages: list[int]) -> Iterator[Part]:
        groups: dict[int, list[int]] = {}
        for position, stage in enumerate(stages):
            if position not in self.left:
                groups.setdefault(stage, []).append(position)
        for _, group in sorted(groups.items()):
            yield self.part_of(group)

    def _leave_borders(self, part: Part) -> None:
        for name in part.inputs:
            if reason := self._cannot_cross(name, into_part=True):
                for reader in set(self._readers[name]).intersection(part.nodes):
                    self.left.setdefault(reader, reason)
        for name in part.outputs:
            if reason := self._cannot_cross(name, into_part=False):
                self.left.setdefault(self._makers[name], reason)

    def _leave_if_scrap(self, part: Part) -> None:
        is_whole = len(part.nodes) == len(self.nodes) and not self._is_body
        worth = sum(_weight(self.nodes[position]) for position in part.nodes)
        if not part.outputs or (worth < _FEWEST_TO_FUSE and not is_whole):
            reason = "its part has too little work to be worth a call"
            self.left |= dict.fromkeys(part.nodes, reason)
