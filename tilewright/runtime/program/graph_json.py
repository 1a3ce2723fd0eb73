"""Describes a program's kernels, in the order in which they are called, as JSON."""

import json
from collections.abc import Sequence

from tilewright.runtime.program import program as vm
from tilewright.runtime.program.listing import format_expr, format_place
from tilewright.runtime.program.ties import weight_keys


def graph_json(program: vm.Program, function: vm.Function) -> str:
    calls = (step for step in vm.walk(function.body) if isinstance(step, vm.Call))
    graph = {
        "function": function.name,
        "inputs": [{"name": i.name, **_type(i.dtype, i.shape)} for i in function.inputs],
        "outputs": [{"name": o.name, **_type(o.dtype, o.shape)} for o in function.outputs],
        "weights": [
            {"name": key, **_type(info.dtype, info.shape)}
            for key, info in zip(weight_keys(program.weights), program.weights)
        ],
        "nodes": [_node(program, function, call) for call in calls],
    }
    return json.dumps(graph)


def _type(dtype: str, shape: Sequence[vm.Expr]) -> dict[str, object]:
    sizes = [format_expr(size) if isinstance(size, str | tuple) else int(size) for size in shape]
    return {"dtype": dtype, "shape": sizes}


def _node(program: vm.Program, function: vm.Function, call: vm.Call) -> dict[str, object]:
    kernel = program.kernels[call.kernel]

    def tensors(wanted: str) -> list[dict[str, object]]:
        return [
            {"at": format_place(program, function, view), **_type(view.dtype, view.shape)}
            for view, role in zip(call.tensors, kernel.roles)
            if role == wanted
        ]

    return {
        "name": kernel.name,
        "symbol": kernel.symbol,
        "parallel": kernel.parallel,
        "model_nodes": call.nodes,
        "inputs": tensors("read"),
        "outputs": tensors("write"),
    }
