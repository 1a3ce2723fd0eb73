"""A `torch.export` program as an ONNX model, through PyTorch's own exporter."""

import logging
import sys
import tempfile
import warnings
from collections.abc import Generator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Protocol

from tilewright import progress
from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.runtime.files.atomic import scratch_folder

_LARGEST_MODEL = (1 << 31) - (1 << 24)
_FAST_PATHS = ("_transformer_encoder_layer_fwd", "_native_multi_head_attention")
_MUTATIONS = ("BUFFER_MUTATION", "PARAMETER_MUTATION", "USER_INPUT_MUTATION")


class ExportedProgram(Protocol):
    """Stands for `torch.export.ExportedProgram` in annotations, which must not need PyTorch."""

    @property
    def graph_signature(self) -> object: ...


def onnx_if_pytorch(model: Any) -> Any:
    """The `onnx.ModelProto` of an exported program. Any other model is returned as it is."""
    torch: Any = sys.modules.get("torch")  # If torch is not imported, the model is not its own.
    if torch is None:
        return model
    if isinstance(model, torch.nn.Module):
        raise Error(
            f"{type(model).__name__} is a PyTorch module; pass torch.export.export(module, "
            'example_inputs), or use torch.compile(module, backend="tilewright")'
        )
    if not isinstance(model, torch.export.ExportedProgram):
        return model
    weights = [*model.state_dict.values(), *model.constants.values()]
    if sum(x.nbytes for x in weights if isinstance(x, torch.Tensor)) > _LARGEST_MODEL:
        raise Error(
            "the program has more than the 2 GB of weights that an ONNX model in memory can; "
            'write it with torch.onnx.export(program, f="model.onnx"), and compile that file'
        )
    with progress.working("exporting a PyTorch program"):
        return _converted(model).model_proto


@contextmanager
def onnx_file(program: ExportedProgram) -> Generator[Path]:
    """A program as a temporary file, whose weights a compile reads without first copying them."""
    converted = _converted(program)
    with ExitStack() as stack:
        try:
            folder = stack.enter_context(scratch_folder(Path(tempfile.gettempdir())))
            converted.save(path := Path(folder, "model.onnx"), external_data=True)
        except OSError as error:
            raise Error(
                f"cannot write the exported model to a temporary folder ({error}); set TMPDIR to "
                "a folder with room for its weights"
            ) from error
        yield path


def _converted(program: Any) -> Any:
    import_extra("onnxscript", "torch", "PyTorch's exporter needs ONNX Script")
    progress.step("exporting to ONNX")
    with exporting():
        converted = sys.modules["torch"].onnx.export(program, verbose=False, optimize=False)
        # The exporter's optimizer is slow, and our passes do its work, except that it removes a
        # scatter which overwrites a whole tensor, as `y[:] = x` does.
        if any(node.op_type == "ScatterND" for node in converted.model.graph.all_nodes()):
            converted.optimize()
    # The exporter turns a write to a buffer or an input into a value, and then drops it.
    for output in converted.exported_program.graph_signature.output_specs:
        if output.kind.name in _MUTATIONS:
            raise Error(
                f"the program changes {output.target!r} in place, and a compiled model has no "
                "state; call eval() on the module first, or return the new value"
            )
    return converted


@contextmanager
def exporting() -> Generator[None]:
    """Silences the exporter's warnings about its own internals, and raises failures as `Error`."""
    logger = logging.getLogger("torch.onnx._internal.exporter._registration")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            warnings.simplefilter("ignore", DeprecationWarning)
            yield
    except Exception as error:  # Its errors have no common base class.
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0]
        if any(name in reason for name in _FAST_PATHS):
            reason += "; call torch.backends.mha.set_fastpath_enabled(False) first"
        raise Error(f"PyTorch cannot export the model to ONNX: {reason}") from error
    finally:
        logger.setLevel(level)
