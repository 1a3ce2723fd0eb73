"""Makes the results of a compiled Dynamo graph share memory as they do in PyTorch.

A compiled model returns separate tensors. But if `forward` returns `y` and `y.T`, a later write
to one must show in the other. The example values on Dynamo's nodes say which tensors share storage.
"""

import importlib
from collections import Counter
from collections.abc import Sequence
from typing import Any

torch: Any = importlib.import_module("torch")


def _example(node: Any) -> Any:
    return getattr(node, "meta", {}).get("example_value")


def _storage(node: Any) -> int | None:
    example = _example(node)
    return example.untyped_storage()._cdata if isinstance(example, torch.Tensor) else None


def _fills_its_storage(example: Any) -> bool:
    proves = torch.fx.experimental.symbolic_shapes.statically_known_true
    return proves(example.untyped_storage().nbytes() == example.numel() * example.itemsize)


def _sizes(nodes: Sequence[Any], values: Sequence[Any]) -> dict[Any, int]:
    """What each of Dynamo's symbols stands for in this call."""
    pairs: list[tuple[Any, Any]] = []
    for example, value in zip(map(_example, nodes), values, strict=True):
        is_tensor = isinstance(example, torch.Tensor)
        pairs += zip(example.shape, value.shape) if is_tensor else [(example, value)]
    return {x.node.expr: int(size) for x, size in pairs if isinstance(x, torch.SymInt)}


class Views:
    def __init__(self, graph: Any) -> None:
        """Changes the graph: where it returns only views of a tensor, it returns the tensor too."""
        inputs, output = graph.graph.find_nodes(op="placeholder"), graph.graph.output_node()
        results = list(output.args[0])
        self._count = len(results)
        owners = {_storage(node): node for node in reversed(graph.graph.nodes)}
        users = Counter(map(_storage, results))
        self._owners: dict[int, int] = {}
        """For each result that is a view, the position of its base among the inputs and results."""
        for index, storage in enumerate(list(map(_storage, results))):
            if storage is None:
                continue
            if (owner := owners[storage]) in inputs:
                self._owners[index] = inputs.index(owner)
            elif users[storage] > 1 and _fills_its_storage(_example(owner)):
                results += [] if owner in results else [owner]
                self._owners[index] = len(inputs) + results.index(owner)
        output.args = (tuple(results),)
        graph.recompile()
        self._nodes = [*inputs, *results]

    def restore(self, args: Sequence[Any], results: list[Any]) -> list[Any]:
        """Turns the compiled graph's results into the original ones, with their views rebuilt."""
        if not self._owners:
            return results
        values = [*args, *results]
        sizes = _sizes(self._nodes, values)

        def number(x: Any) -> int:
            return int(x.node.expr.xreplace(sizes)) if isinstance(x, torch.SymInt) else x

        for at in {at for at in self._owners.values() if at >= len(args)}:
            strides = tuple(map(number, _example(self._nodes[at]).stride()))
            if (x := values[at]).stride() != strides:
                values[at] = x.new_empty_strided(x.shape, strides).copy_(x)
        restored = results[: self._count]
        for index, at in self._owners.items():
            view, owner = _example(self._nodes[len(args) + index]), _example(self._nodes[at])
            moved = (values[at].storage_offset() - number(owner.storage_offset())) * owner.itemsize
            restored[index] = (
                values[at]
                .new_empty(0, dtype=view.dtype)
                .set_(
                    values[at].untyped_storage(),
                    number(view.storage_offset()) + moved // view.itemsize,
                    results[index].shape,
                    tuple(map(number, view.stride())),
                )
            )
        return restored
