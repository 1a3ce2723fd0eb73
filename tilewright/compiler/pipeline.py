"""Compiles a model to an artifact: imports it, runs the passes, verifies, and generates code."""

import errno
import logging
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import takewhile
from typing import TypeAlias, cast

from xdsl.context import Context
from xdsl.dialects.builtin import Builtin, ModuleOp
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import DiagnosticException, ParseError

from tilewright import progress
from tilewright.backends.fingerprints import ModelWeights, with_fingerprints
from tilewright.backends.program import Lowered, write_program
from tilewright.compiler.garbage import settle_garbage, watch
from tilewright.dialects import relax, tir, vm
from tilewright.dialects.attributes import free, freeing_erased
from tilewright.dialects.relax.constants import recording_reads
from tilewright.errors import Error
from tilewright.frontend import InputShapes, Model, import_model
from tilewright.frontend.model.loading import load
from tilewright.frontend.states import declare_states, fixed_by_outputs
from tilewright.passes.custom import Pipeline, choose_passes
from tilewright.passes.forecast import forecasting
from tilewright.passes.pipelines import PASSES, default_pipeline
from tilewright.passes.schedule.choices import Choices, enter_level
from tilewright.runtime.program.artifact import Artifact
from tilewright.target import Target, with_dot_products

AfterPass: TypeAlias = Callable[[str, ModuleOp], object]
"""Called with `"import"` and then with each pass's name. It must not change the module."""

LOG = logging.getLogger(__name__)
"""Logs the end of each step, at the level DEBUG."""

VERIFY_EACH_PASS = False
"""Whether to verify after Tilewright's own passes too. Tests do; it doubles the compile time."""


def _context() -> Context:
    from xdsl.dialects.arith import Arith  # Slow to import, and most compiles parse nothing.
    from xdsl.dialects.math import Math

    from tilewright.dialects.tir.dialect import TIR

    context = Context()
    for dialect in (Builtin, Arith, Math, relax.RELAX, TIR, vm.VM):
        context.load_dialect(dialect)
    return context


@contextmanager
def _ir_errors(problem: str = "invalid IR") -> Generator[None]:
    try:
        yield
    except (ParseError, DiagnosticException) as error:
        raise Error("\n".join([f"{problem}: {error}", *getattr(error, "__notes__", ())])) from error
    except RecursionError as error:
        raise Error(f"{problem}: it is nested too deeply") from error


def parse_module(text: str, name: str = "<unknown>") -> ModuleOp:
    from xdsl.parser import Parser

    with _ir_errors():
        return Parser(_context(), text.removeprefix("\ufeff"), name).parse_module()


def _imported(
    model: object,
    input_shapes: InputShapes,
    keep_params_as_input: bool,
    trees: bool = False,
    equal_by_name: bool = True,
    states: Mapping[str, str] | None = None,
) -> ModuleOp:
    progress.step("importing")
    if not isinstance(model, ModuleOp):
        watch(source := load(cast(Model, model)))
        build = partial(
            import_model,
            source,
            keep_params_as_input=keep_params_as_input,
            trees=trees,
            equal_by_name=equal_by_name,
            has_states=bool(states),
        )
        module = build(input_shapes)
        if states and (fixed := fixed_by_outputs(module, states)).keys() - input_shapes.keys():
            module = build({**fixed, **input_shapes})
    elif input_shapes or keep_params_as_input:
        raise Error("input_shapes and keep_params_as_input apply to ONNX models, not to IR")
    else:
        with _ir_errors():
            model.verify()
        module = model.clone()
        if trees:
            tir.keep_trees(module)
    if states:
        declare_states(module, states)
    return module


def _is_own(step: ModulePass) -> bool:
    return PASSES.get(step.name) is type(step)


def run_passes(
    model: object,
    passes: Sequence[ModulePass],
    input_shapes: InputShapes,
    keep_params_as_input: bool = False,
    after_pass: AfterPass | None = None,
    states: Mapping[str, str] | None = None,
) -> ModuleOp:
    """Import a model, or copy a module, and apply passes to it."""
    module = _imported(model, input_shapes, keep_params_as_input, states=states)
    _apply(module, passes, after_pass)
    return module


def _apply(
    module: ModuleOp,
    passes: Sequence[ModulePass],
    after_pass: AfterPass | None,
    is_new: bool = True,
) -> None:
    context = Context() if all(map(_is_own, passes)) else _context()
    written: set[tir.FuncOp] = set()

    def finish(name: str, trusted: bool) -> None:
        if not trusted:
            with _ir_errors(f"invalid IR after {name}"):
                module.verify()
        elif VERIFY_EACH_PASS:
            module.verify()
            for func in module.ops:  # A tree must also make valid operations.
                if isinstance(func, tir.FuncOp) and func.tree and func not in written:
                    written.add(func)
                    tir.write_kernel(func.tree.data).verify()
        with progress.hidden():  # Either may print.
            LOG.debug("finished %s", name)
            if after_pass:
                after_pass(name, module)

    if is_new:
        finish("import", trusted=True)
    for step in passes:
        progress.step(step.name)
        # Users' code, which may keep an operation, never sees a module that keeps trees.
        with freeing_erased() if tir.keeps_trees(module) else nullcontext():
            step.apply(context, module)
        finish(step.name, _is_own(step))


@contextmanager
def _memory_errors() -> Generator[None]:
    try:
        yield
    except (MemoryError, OSError) as error:
        if isinstance(error, OSError) and error.errno != errno.ENOMEM:
            raise
        raise Error(
            f"there is not enough memory to compile the model ({error}); it can take twice the "
            "size of the weights"
        ) from None


def _verify_lowered(module: ModuleOp) -> None:
    progress.step("generating code")
    with _ir_errors("invalid IR before code generation"):
        module.verify()


def _compile_levels(
    imported: Callable[[Sequence[ModulePass]], ModuleOp],
    target: Target,
    passes_for: Callable[[Target], list[ModulePass]],
    after_pass: AfterPass | None,
) -> Artifact:
    """The passes run once while they are the same for all levels, and from there on for each."""
    from tilewright.compiler.levels import LevelsBuilder, has_integer_products

    pipelines = {level: passes_for(level) for level in with_dot_products(target)}
    steps = zip(*pipelines.values())
    shared = [x[0] for x in takewhile(lambda x: x.count(x[0]) == len(x), steps)]
    builder = LevelsBuilder()
    with recording_reads() as read:
        module = imported([step for passes in pipelines.values() for step in passes])
        weights = ModelWeights(module, read)
        _apply(module, shared, after_pass)
        for level in with_dot_products(target, has_integer_products(module)):
            own = module.clone()
            enter_level(level.text)
            with builder.folds.recording():
                _apply(own, pipelines[level][len(shared) :], after_pass, is_new=False)
            _verify_lowered(own)
            builder.add(level, own)

    def lower_packing(packing: ModuleOp, level: Target) -> None:
        with Choices().in_force():  # Tuning is for the model's kernels.
            _apply(packing, default_pipeline(level, 0), None, is_new=False)
        _verify_lowered(packing)

    artifact = builder.finish(target.text, lower_packing, weights, read)
    with progress.hidden():
        LOG.debug("finished codegen")
    return artifact


@_memory_errors()
def compile_model(
    model: object,
    target: Target,
    input_shapes: InputShapes,
    opt_level: int,
    keep_params_as_input: bool = False,
    pipeline: Pipeline | None = None,
    after_pass: AfterPass | None = None,
    trees: bool = False,
    equal_by_name: bool = True,
    states: Mapping[str, str] | None = None,
) -> Artifact:
    """`trees` promises that `after_pass` looks at kernels only through `tir.read_kernel`."""

    def imported(passes: Sequence[ModulePass]) -> ModuleOp:
        # Trees are faster, but a user's pass or callback expects to find operations in each kernel.
        as_trees = all(map(_is_own, passes)) and (trees or after_pass is None)
        return _imported(model, input_shapes, keep_params_as_input, as_trees, equal_by_name, states)

    passes_for = partial(choose_passes, pipeline, opt_level=opt_level)
    if target.levels:
        return _compile_levels(imported, target, passes_for, after_pass)
    passes = passes_for(target)

    def lower(
        expect: Callable[[tir.Kernel], None] | None = None,
    ) -> tuple[Lowered, ModelWeights, set[str]]:
        with recording_reads() as read:
            module = imported(passes)
            weights = ModelWeights(module, read)
            with forecasting(module, passes, expect) if expect else nullcontext():
                _apply(module, passes, after_pass)
        _verify_lowered(module)
        lowered = write_program(module)
        if tir.keeps_trees(module) and after_pass is None:  # Then nobody else has seen it.
            free([module])
        else:
            watch(module)
        return lowered, weights, read

    if target.gpu:
        from tilewright.backends.cuda.codegen import generate

        lowered, weights, read = lower()
        artifact = generate(lowered, target)
    else:
        from tilewright.backends.llvm.codegen import CodeGenerator

        # A pipeline of the user's may do anything to a kernel after scheduling it.
        foreseeable = passes == default_pipeline(target, opt_level)
        with CodeGenerator(target) as generator:
            lowered, weights, read = lower(generator.expect if foreseeable else None)
            artifact = generator.finish(lowered, meanwhile=partial(settle_garbage, lowered))
    with progress.hidden():
        LOG.debug("finished codegen")
    return with_fingerprints(artifact, lowered, weights, read)
