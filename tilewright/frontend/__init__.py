"""ONNX to relax. Importing a family's module registers its operators."""

# pyright: reportUnusedImport=false
# ruff: noqa: F401

from tilewright.frontend import (
    attention,
    control,
    determinant,
    einsum,
    elementwise,
    filters,
    fourier,
    functions,
    gguf,
    indexing,
    linear,
    microsoft,
    ngrams,
    patches,
    quantized,
    randomness,
    recurrent,
    reductions,
    regions,
    resize,
    rows,
    sampling,
    selection,
    sequences,
    shapes,
    suppression,
    unique,
    windows,
)
from tilewright.frontend.importer import import_model
from tilewright.frontend.loading import Model
from tilewright.frontend.signature import InputShapes

__all__ = ["InputShapes", "Model", "import_model"]
