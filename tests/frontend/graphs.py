"""Models of many nodes, since one compile costs more than one node.

g = Graph(x=("n", 3))
g("Add", g("Relu", "x"), np.float32(1))
g.check({"x": normal(5, 3)})
"""

from collections.abc import Mapping
from itertools import count
from typing import Any

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import tilewright as tw
from tests import models
from tilewright.dtypes import Array
from tilewright.runtime.program import program

Feed = Mapping[str, Array]

on_both_targets = pytest.mark.parametrize(
    "target", ["llvm", pytest.param("cuda", marks=[pytest.mark.cuda, pytest.mark.slow])]
)


def i64(*values: int) -> Array:
    return np.array(values, np.int64)


def f32(*values: float) -> Array:
    return np.array(values, np.float32)


def scalar(value: Any, dtype: str | None = None) -> Array:
    return np.array(value, dtype or ("float32" if isinstance(value, float) else None))


class Graph:
    """Its outputs are `outputs` if that is set, and otherwise the values that no node uses."""

    def __init__(self, opset: int = 18, /, **inputs: models.Input) -> None:
        self.opset, self.inputs = opset, inputs
        self.nodes: list[onnx.NodeProto] = []
        self.constants: dict[str, Array] = {}
        self.outputs: list[str] = []
        self._numbers, self._used = count(), set[str]()

    def __call__(self, op: str, *operands: Any, results: int = 1, **attributes: Any) -> Any:
        """Add a node, and return its results' names. An operand that is no name is a constant."""
        inputs = list(map(self.name, operands))
        names = [f"{op}{next(self._numbers)}" for _ in range(results)]
        self.nodes.append(models.node(op, inputs, names, **attributes))
        self._used.update(inputs)
        return names[0] if results == 1 else names

    def name(self, operand: Any) -> str:
        if operand is None or isinstance(operand, str):
            return operand or ""
        array = operand if isinstance(operand, np.ndarray) else np.array(operand)
        name = f"constant{next(self._numbers)}"
        self.constants[name] = (
            array if array is operand or array.dtype != float else f32(operand)[0]
        )
        return name

    def inner(self, **inputs: models.Input) -> "Graph":
        """A subgraph, whose names differ from this graph's."""
        graph = Graph(self.opset, **inputs)
        graph._numbers, graph._used = self._numbers, self._used
        return graph

    def returning(self, *results: Any) -> onnx.GraphProto:
        """This subgraph as an attribute."""
        outputs = [onnx.ValueInfoProto(name=self("Identity", x)) for x in results]
        inputs = [models.describe(name, value) for name, value in self.inputs.items()]
        constants = [numpy_helper.from_array(np.asarray(x), k) for k, x in self.constants.items()]
        return helper.make_graph(self.nodes, "inner", inputs, outputs, constants)

    def model(self) -> onnx.ModelProto:
        unused = [name for x in self.nodes for name in x.output if name not in self._used]
        outputs = self.outputs or unused
        return models.make_model(self.nodes, self.inputs, self.constants, outputs, self.opset)

    def compile(self, **options: Any) -> tw.Module:
        return tw.compile(self.model(), **options)

    def feed(self, **sizes: int) -> dict[str, Array]:
        """The example arrays, and normal values for the inputs that are given as shapes."""
        return {
            name: x
            if isinstance(x, np.ndarray)
            else models.normal(*(sizes.get(dim, dim) for dim in x), seed=seed)
            for seed, (name, x) in enumerate(self.inputs.items())
            if isinstance(x, np.ndarray) or not any(isinstance(dim, tuple) for dim in x)
        }

    def check(self, *feeds: Feed, tolerance: float = 1e-4, **options: Any) -> tw.Module:
        """Compare the native program and the interpreter with ONNX Runtime, at both levels."""
        model, feeds = self.model(), feeds or (self.feed(),)
        wanted = [models.reference(model, feed) for feed in feeds]
        for opt_level in (0, 3):
            lib = tw.compile(model, opt_level=opt_level, **options)
            for feed, want in zip(feeds, wanted):
                got, shapes = lib.run(feed), {name: x.shape for name, x in feed.items()}
                for output, actual, stepped, expected in zip(
                    model.graph.output, got, interpret(lib, feed), want, strict=True
                ):
                    try:
                        models.assert_close([actual], [expected], tolerance)
                        np.testing.assert_array_equal(stepped, actual, strict=True)
                    except AssertionError as error:
                        makers = [x for x in self.nodes if output.name in x.output]
                        error.add_note(f"opt_level={opt_level}, {shapes}")
                        error.add_note("".join(map(onnx.printer.to_text, makers)))
                        raise
        return lib

    def refused(self, message: str, **options: Any) -> None:
        with pytest.raises(tw.Error, match=message):
            self.compile(**options)


def interpret(lib: tw.Module, feed: Feed) -> list[Array]:
    main = tw.VirtualMachine(lib, tw.cpu(), stepping=True)["main"]
    return [x.numpy() for x in main(*(tw.tensor(feed[info.name]) for info in lib.inputs))]


def fails_and_recovers(lib: tw.Module, good: Feed, message: str, **bad: Array) -> None:
    """With some inputs replaced, the native program and the interpreter both report an error."""
    before = lib.run(good)
    for run in (tw.Module.run, interpret):
        with pytest.raises(tw.Error, match=message):
            run(lib, {**good, **bad})
    models.assert_close(lib.run(good), before, tolerance=0)


def instructions(lib: tw.Module, kind: type) -> list[Any]:
    (main,) = lib.artifact.program.functions
    return [x for x in program.walk(main.prologue + main.body) if isinstance(x, kind)]


def kernels(lib: tw.Module) -> list[str]:
    """The name of each kernel that is called."""
    return [lib.artifact.program.kernels[x.kernel].name for x in instructions(lib, program.Call)]
