"""ONNX to relax. Importing a family's module registers its operators."""

# pyright: reportUnusedImport=false
# ruff: noqa: F401

from tilewright.frontend import (
    attention,
    control,
    einsum,
    elementwise,
    functions,
    indexing,
    linear,
    microsoft,
    quantized,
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

__all__ = ["InputShapes", "Model", "import_model"]
