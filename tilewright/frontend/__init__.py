"""ONNX to relax. The importer walks a model's graph, and calls each node's operator.

`model` reads the file, `operators` has the operators, and `building` what they are written with.
"""

from tilewright.frontend import operators
from tilewright.frontend.importer import import_model
from tilewright.frontend.model.loading import Model
from tilewright.frontend.signature import InputShapes

__all__ = ["InputShapes", "Model", "import_model", "operators"]
