"""A folder of models: NAME/model.onnx, and NAME/WORKLOAD.npz for each set of inputs."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatch
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Feeds = dict[str, Array]
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Workload:
    path: Path

    @property
    def name(self) -> str:
        return self.path.stem

    def feeds(self) -> Feeds:
        with np.load(self.path) as arrays:
            return dict(arrays)

    def shapes(self) -> Shapes:
        return {name: array.shape for name, array in self.feeds().items()}


@dataclass(frozen=True)
class Model:
    path: Path
    workloads: tuple[Workload, ...]

    @property
    def name(self) -> str:
        return self.path.parent.name

    @cached_property
    def inputs(self) -> dict[str, tuple[int | str, ...]]:
        """The declared shapes. An open dimension is its name, which may be empty."""
        import onnx  # A worker imports this file, and must not pay for onnx in peak memory.

        graph = onnx.load(self.path, load_external_data=False).graph
        weights = {tensor.name for tensor in graph.initializer}
        return {
            value.name: tuple(
                dim.dim_value if dim.dim_value > 0 else dim.dim_param
                for dim in value.type.tensor_type.shape.dim
            )
            for value in graph.input
            if value.name not in weights
        }

    @property
    def is_dynamic(self) -> bool:
        return any(isinstance(dim, str) for shape in self.inputs.values() for dim in shape)

    @property
    def megabytes(self) -> float:
        """The size of the model with its external data, nearly all of which is weights."""
        files = [file for file in self.path.parent.iterdir() if file.suffix != ".npz"]
        return sum(file.stat().st_size for file in files) / 1e6


def find_models(folder: Path, models: Sequence[str], workloads: Sequence[str]) -> list[Model]:
    """The models that have a matching workload. Names may be globs; none at all selects all."""
    found = []
    for path in sorted(folder.glob("*/model.onnx")):
        files = [f for f in sorted(path.parent.glob("*.npz")) if matches(f.stem, workloads)]
        if files and matches(path.parent.name, models):
            found.append(Model(path, tuple(map(Workload, files))))
    return found


def matches(name: str, patterns: Sequence[str]) -> bool:
    return not patterns or any(fnmatch(name, pattern) for pattern in patterns)
