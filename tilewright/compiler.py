"""The way from a model to an artifact: import, the target's pipeline, the backend."""

from collections.abc import Generator
from contextlib import contextmanager
from typing import cast

from xdsl.context import Context
from xdsl.dialects.arith import Arith
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.dialects.math import Math
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from tilewright.backends.program import Lowered, write_program
from tilewright.dialects import relax, tir, vm
from tilewright.dialects.tir.convert import remembering_trees
from tilewright.errors import Error
from tilewright.frontend import InputShapes, Model, import_model
from tilewright.passes.pipelines import default_pipeline
from tilewright.runtime.artifact import Artifact
from tilewright.target import Target

VERIFY_EACH_PASS = False
"""Tests turn this on. It doubles the time that a compile takes."""


def _context() -> Context:
    context = Context()
    for dialect in (Builtin, Arith, Math, relax.RELAX, tir.TIR, vm.VM):
        context.load_dialect(dialect)
    return context


@contextmanager
def _ir_errors() -> Generator[None]:
    try:
        yield
    except (ParseError, DiagnosticException) as error:
        raise Error(
            "\n".join([f"invalid IR: {error}", *getattr(error, "__notes__", ())])
        ) from error
    except RecursionError as error:
        raise Error("invalid IR: it is nested too deeply") from error


def parse_module(text: str) -> ModuleOp:
    with _ir_errors():
        return Parser(_context(), text.removeprefix("\ufeff")).parse_module()


@remembering_trees()
def _lower(
    model: object,
    target: Target,
    input_shapes: InputShapes,
    opt_level: int,
    keep_params_as_input: bool,
) -> Lowered:
    if isinstance(model, ModuleOp):
        if input_shapes or keep_params_as_input:
            raise Error("input_shapes and keep_params_as_input apply to ONNX models, not to IR")
        with _ir_errors():
            model.verify()
        module = model.clone()
    else:
        module = import_model(cast(Model, model), input_shapes, keep_params_as_input)
    context = _context()
    for step in default_pipeline(target, opt_level):
        if VERIFY_EACH_PASS:
            module.verify()
        step.apply(context, module)
    if VERIFY_EACH_PASS:
        module.verify()
    return write_program(module)


def compile_model(
    model: object,
    target: Target,
    input_shapes: InputShapes,
    opt_level: int,
    keep_params_as_input: bool = False,
) -> Artifact:
    lowered = _lower(model, target, input_shapes, opt_level, keep_params_as_input)
    if target.gpu:
        from tilewright.backends.cuda.codegen import generate
    else:
        from tilewright.backends.llvm.codegen import generate
    return generate(lowered, target)
