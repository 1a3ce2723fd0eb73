"""Running passes on modules and on ONNX models, to look at the IR in between."""

import io
from collections import Counter
from collections.abc import Iterator

import onnx
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.printer import Printer

from tilewright.frontend import import_model
from tilewright.passes.pipelines import PASSES, default_pipeline
from tilewright.target import parse_target


def text_of(module: ModuleOp, generic: bool = False) -> str:
    stream = io.StringIO()
    Printer(stream, print_generic_format=generic).print_op(module)
    return stream.getvalue()


def run_passes(module: ModuleOp, *names: str) -> ModuleOp:
    """A copy of the module after some passes."""
    module = module.clone()
    for name in names:
        PASSES[name]().apply(Context(), module)
    return module


def stages(model: onnx.ModelProto, target: str = "llvm") -> Iterator[tuple[str, ModuleOp]]:
    """The one module, as imported and after each pass of the default pipeline."""
    module = import_model(model, {}, False)
    yield "import", module
    for step in default_pipeline(parse_target(target), 3):
        step.apply(Context(), module)
        yield step.name, module


def module_after(name: str, model: onnx.ModelProto, target: str = "llvm") -> ModuleOp:
    return next(module for step, module in stages(model, target) if step == name)


def operations_after(name: str, model: onnx.ModelProto, target: str = "llvm") -> Counter[str]:
    """How many of each relax operation there are after a pass, by their short names."""
    module = module_after(name, model, target)
    return Counter(op.name.removeprefix("relax.") for op in module.walk())
