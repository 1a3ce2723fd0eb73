"""IR in a file. Its large weights are in a safetensors file beside it, which the module names."""

import codecs
import io
import shutil
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from xdsl.dialects.builtin import ModuleOp, StringAttr

from tilewright.compiler.pipeline import parse_module
from tilewright.dialects import relax
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files.atomic import writing
from tilewright.runtime.params import load_param_dict, save_param_dict

WEIGHTS = "relax.weights"
"""The module's attribute that holds the weights file's name."""


def decode(data: bytes, name: str) -> str:
    """Read UTF-8 or UTF-16, with a byte-order mark or CRLF line ends, as Windows tools write."""
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return io.TextIOWrapper(io.BytesIO(data), "utf-16" if wide else "utf-8-sig").read()
    except UnicodeDecodeError:
        raise Error(f"{name} is not IR text; save it as UTF-8") from None


def load_weights(module: ModuleOp, folder: Path) -> None:
    """Attach the arrays in the file that the module names, if it names one."""
    if (name := module.attributes.pop(WEIGHTS, None)) is None:
        return
    if not isinstance(name, StringAttr):
        raise Error(f"the module's {WEIGHTS} is {name}; make it a file's name, in quotes")
    if not (path := folder / name.data).exists():
        raise Error(
            f"the IR's weights are in {path}, which is missing; keep the two files together"
        )
    tensors = load_param_dict(path)
    relax.attach_weights(module, {key: np.asarray(tensor) for key, tensor in tensors.items()})


def read_module(path: Path) -> ModuleOp:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read the IR {path}: {error.strerror}") from None
    if not (text := decode(data, str(path))).strip():
        raise Error(f"{path} is empty; `tilewright compile --emit` writes IR")
    module = parse_module(text, str(path))
    load_weights(module, path.parent)
    return module


def weights_path(path: Path) -> Path:
    # Not `model.safetensors`, which is likely to be the checkpoint that the model came from.
    return path.with_name(f"{path.name}.safetensors")


def name_weights(module: ModuleOp, path: Path) -> dict[str, Array]:
    """Make a module refer to the weights file of `path`, and return what belongs in that file."""
    if weights := relax.weight_table(module):
        module.attributes[WEIGHTS] = StringAttr(weights_path(path).name)
    return weights


def write_text(path: Path, text: str, weights: Mapping[str, Array]) -> list[Path]:
    """Returns the files that it wrote."""
    with writing(path) as staged:
        staged.write_text(text, encoding="utf-8")
        if not weights or staged == path:  # No file can go next to /dev/stdout.
            return [path]
        with writing(weights_path(path)) as beside:
            beside.write_bytes(save_param_dict(weights))
            if path.exists():  # The weights are as private as the IR.
                shutil.copymode(path, beside)
    return [path, weights_path(path)]
