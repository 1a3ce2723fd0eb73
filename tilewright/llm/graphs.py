"""Edits an exported graph for generation: one sequence, a cache as state, and one row of logits.

This is imported only when a model is not in the compile cache.
"""

import re
from collections.abc import Iterable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tilewright.errors import Error
from tilewright.frontend.model.loading import Source, load
from tilewright.frontend.model.ordering import initializer_names, subgraphs
from tilewright.llm import inputs
from tilewright.llm.inputs import Part, cache_entry, is_about_source

_OWN = "tilewright.llm."
"""Begins the names of the values that are added."""
_FIRST_OPSET_WITH_SLICE_INPUTS = 10


def _dims(value: onnx.ValueInfoProto) -> list[onnx.TensorShapeProto.Dimension]:
    return list(value.type.tensor_type.shape.dim)


def _is_open(dim: onnx.TensorShapeProto.Dimension) -> bool:
    return not dim.HasField("dim_value") or dim.dim_value < 0


def _constant(graph: onnx.GraphProto, name: str, value: object) -> str:
    graph.initializer.append(numpy_helper.from_array(np.asarray(value), _OWN + name))
    return _OWN + name


def _keep(values: Iterable[onnx.ValueInfoProto], names: Iterable[str]) -> list[onnx.ValueInfoProto]:
    by_name = {value.name: value for value in values}
    return [by_name[name] for name in names]


def _read_instead(graph: onnx.GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        node.input[:] = [new if name == old else name for name in node.input]
        for inner in subgraphs(node):
            _read_instead(inner, old, new)


def _fix_sizes(values: list[onnx.ValueInfoProto], head_size: int | None, path: Path) -> None:
    """Leaves open only the lengths, since code for known sizes is faster."""
    for value in values:
        dims = _dims(value)
        for axis, dim in enumerate(dims):
            if _is_open(dim) and (axis == 0 < len(dims) - 1 or dim.dim_param == "batch_size"):
                dim.dim_value = 1
        still_open = list(filter(_is_open, dims))
        if cache_entry(value.name) and len(still_open) > 1:
            last = dims[-1]
            is_length = re.search("seq|past|len", last.dim_param)
            if head_size is None or len(still_open) > 2 or not _is_open(last) or is_length:
                raise Error(
                    f"{path} leaves more than the length of {value.name!r} open; give head_size in "
                    "config.json if that is its last axis, or export it with the others fixed"
                )
            last.dim_value = head_size


def _last_row(model: onnx.ModelProto, logits: str, path: Path) -> onnx.ValueInfoProto:
    """The logits of the last token or of none. `relax-push-slices` then saves the other rows."""
    opset = max((x.version for x in model.opset_import if x.domain in ("", "ai.onnx")), default=0)
    if opset < _FIRST_OPSET_WITH_SLICE_INPUTS:
        raise Error(f"{path} has opset {opset}; export it with 10 or later")
    graph = model.graph
    minus_one, end, zero, axis = (
        _constant(graph, str(x), np.array([x], np.int64)) for x in (-1, 2**63 - 1, 0, -2)
    )
    last, count, wanted = (_OWN + name for name in ("last", "count", "logits"))
    flag = helper.make_tensor_value_info(inputs.WANTS_LOGITS, onnx.TensorProto.INT64, [count])
    graph.input.append(flag)
    graph.node.extend(
        [
            helper.make_node("Slice", [logits, minus_one, end, axis], [last]),
            helper.make_node("Shape", [flag.name], [count]),
            helper.make_node("Slice", [last, zero, count, axis], [wanted]),
        ]
    )
    return onnx.ValueInfoProto(name=wanted)


def _check_inputs(names: list[str], part: Part, path: Path) -> None:
    known = {*inputs.MADE_FOR_EACH_STEP, inputs.SOURCE_STATES, inputs.SOURCE_MASK}
    unknown = [x for x in names if x not in known and not cache_entry(x)]
    if unknown or not set(names) & set(inputs.TOKENS):
        problem = f"the input {unknown[0]!r}" if unknown else "no input_ids"
        raise Error(
            f"{path} has {problem}, so it is no {'encoder' if part == 'encoder' else 'decoder'} "
            "of token ids; run it with tw.compile"
        )


def prepare(path: Path, part: Part, head_size: int | None) -> tuple[Source, dict[str, str]]:
    """The edited model, and its states. The first output is the logits or the encoder's result."""
    source = load(path)
    graph = source.model.graph
    weights = initializer_names(graph)
    names = [x.name for x in graph.input if x.name not in weights]
    _check_inputs(names, part, path)
    if inputs.USE_CACHE in names:  # The input stays, to show that the file has another part.
        part = "next" if part == "decoder" else part
        _read_instead(graph, inputs.USE_CACHE, _constant(graph, "use", [part == "next"]))
    past = {entry: name for name in names if (entry := cache_entry(name))}
    present = {entry: x.name for x in graph.output if (entry := cache_entry(x.name))}
    states: dict[str, str] = {}
    if part in ("decoder", "next"):
        own = [entry for entry in past if not is_about_source(entry)]
        if lost := [past[entry] for entry in own if entry not in present]:
            raise Error(f"{path} has no output that continues {lost[0]!r}; export it with a cache")
        states = {past[entry]: present[entry] for entry in own}
    else:
        names = [name for name in names if name not in past.values()]
    taken = _keep(graph.input, names)
    _fix_sizes(taken, head_size, path)
    for value in taken if part == "next" else ():
        for dim in _dims(value)[-1:] if value.name in (*inputs.TOKENS, *inputs.POSITIONS) else ():
            dim.dim_value = 1
    outputs = [x.name for x in graph.output]
    results = _keep(graph.output, present.values() if part == "first" else states.values())
    del graph.input[:], graph.output[:]
    graph.input.extend(taken)
    if part == "encoder":
        graph.output.add(name=outputs[0])
    elif "logits" in outputs:
        graph.output.extend([_last_row(source.model, "logits", path), *results])
    else:
        raise Error(f"{path} has no output 'logits'; export it for text generation")
    return source, states
