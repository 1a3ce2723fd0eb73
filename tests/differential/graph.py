"""A graph in which every value carries its right answer, so that any part of it is a test too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import onnx
from onnx import helper, numpy_helper

from tests.models import describe
from tilewright.dtypes import Array

FEEDS = 3
"""Each graph runs on this many sets of inputs. Only the last holds NaN and infinity."""

Dim = int | tuple[int, ...]
"""A fixed size, or an open one as its size in each feed."""


def sizes_of(dim: Dim) -> tuple[int, ...]:
    return (dim,) * FEEDS if isinstance(dim, int) else dim


def dim_of(sizes: Iterable[int]) -> Dim:
    sizes = tuple(sizes)
    return sizes[0] if len(set(sizes)) == 1 else sizes


@dataclass(eq=False)
class Value:
    """An input, a constant or a result of `node`."""

    name: str
    arrays: Sequence[Array]
    errors: Sequence[float] = (0.0,) * FEEDS
    """How far rounding may have moved an element, in each feed."""
    node: onnx.NodeProto | None = None
    operands: Sequence[Value] = ()
    constant: bool = False
    tied: bool = True
    """Whether an input's open dimensions are named, which ties them to those of the same sizes."""

    @property
    def shape(self) -> list[Dim]:
        return [dim_of(sizes) for sizes in zip(*(x.shape for x in self.arrays))]

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def dtype(self) -> str:
        return self.arrays[0].dtype.name

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype

    @property
    def exact(self) -> bool:
        return not any(self.errors)

    def declaration(self) -> onnx.ValueInfoProto:
        def declared(dim: Dim) -> int | str | None:
            if isinstance(dim, int):
                return dim
            return "n" + "_".join(map(str, dim)) if self.tied else None

        return describe(self.name, (self.arrays[0].dtype, [*map(declared, self.shape)]))


@dataclass(frozen=True)
class Settings:
    """What graphs must have in common to be compiled as one model."""

    opset: int
    target: str
    threads: int


@dataclass(frozen=True)
class Graph:
    outputs: Sequence[Value]
    settings: Settings

    def values(self) -> list[Value]:
        """Those that the outputs depend on, each after its operands."""
        found: dict[Value, None] = {}

        def visit(value: Value) -> None:
            if value not in found:
                for operand in value.operands:
                    visit(operand)
                found[value] = None

        for output in self.outputs:
            visit(output)
        return list(found)

    def inputs(self) -> list[Value]:
        return [x for x in self.values() if x.node is None and not x.constant]

    def nodes(self) -> list[onnx.NodeProto]:
        return list({x.node.name: x.node for x in self.values() if x.node is not None}.values())

    def model(self) -> onnx.ModelProto:
        graph = helper.make_graph(
            self.nodes(),
            "random",
            [x.declaration() for x in self.inputs()],
            [onnx.ValueInfoProto(name=x.name) for x in self.outputs],
            [numpy_helper.from_array(x.arrays[0], x.name) for x in self.values() if x.constant],
        )
        return model_of(graph, self.settings.opset)


def model_of(graph: onnx.GraphProto, opset: int) -> onnx.ModelProto:
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10)
