"""ONNX to relax. Importing a family's module registers its operators."""

from tilewright.frontend import (
    attention,
    control,
    einsum,
    elementwise,
    indexing,
    linear,
    reductions,
    resize,
    rows,
    selection,
    shapes,
    windows,
)
from tilewright.frontend.importer import import_model
from tilewright.frontend.loading import Model
from tilewright.frontend.signature import InputShapes

__all__ = [
    "InputShapes", "Model", "attention", "control", "einsum", "elementwise", "import_model",
    "indexing", "linear", "reductions", "resize", "rows", "selection", "shapes", "windows",
]  # fmt: skip
