"""ONNX to relax. Importing a family's module registers its operators."""

from tilewright.frontend import elementwise, indexing, linear, reductions, shapes, windows
from tilewright.frontend.importer import import_model
from tilewright.frontend.loading import Model
from tilewright.frontend.signature import InputShapes

__all__ = [
    "InputShapes",
    "Model",
    "elementwise",
    "import_model",
    "indexing",
    "linear",
    "reductions",
    "shapes",
    "windows",
]
