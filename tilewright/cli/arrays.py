"""Inputs from .npy and .npz files, and outputs to .npz.

Neither format has bfloat16, so float32 stands in for it both ways.
"""

import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files.atomic import replacing
from tilewright.runtime.program import TensorInfo


def read_inputs(texts: Sequence[str], inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    """An unnamed .npy file is the model's only input, or else the one that it is named after."""
    feeds: dict[str, Array] = {}
    for text in texts:
        # Names and paths may both hold "=", so the model's own names decide where to split.
        named = [info.name for info in inputs if text.startswith(f"{info.name}=")]
        name = max(named, key=len, default=None)
        path = Path(text if name is None else text[len(name) + 1 :])
        if name is None and "=" in text and not path.exists():
            names = ", ".join(f"'{info.name}'" for info in inputs)
            raise Error(f"--input '{text}' names neither a file nor one of the inputs {names}")
        arrays = _read(path)
        if not isinstance(arrays, dict):
            arrays = {name or (inputs[0].name if len(inputs) == 1 else path.stem): arrays}
        elif name is not None:
            raise Error(f"{path} names its own arrays; pass it without '{name}='")
        if repeated := sorted(feeds.keys() & arrays.keys()):
            raise Error(f"input '{repeated[0]}' is given again by {path}; pass it once")
        feeds |= arrays
    for info in inputs:
        if info.dtype == "bfloat16" and info.name in feeds and feeds[info.name].dtype == np.float32:
            feeds[info.name] = feeds[info.name].astype(dtypes.to_numpy(info.dtype))
    return feeds


def _read(path: Path) -> Array | dict[str, Array]:
    try:
        with path.open("rb") as file:
            loaded: Array | Mapping[str, Array] = np.load(file, allow_pickle=False)
            return dict(loaded) if isinstance(loaded, Mapping) else loaded
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error):
        raise Error(
            f"cannot read {path}: it is not a whole .npy or .npz file of numbers; write one with "
            "numpy.save or numpy.savez"
        ) from None


def write_outputs(path: Path, outputs: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, and would mistake an output called "file".
    try:
        with replacing(path) as staged, zipfile.ZipFile(staged, "w") as archive:
            for name, array in outputs.items():
                stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, stored, allow_pickle=False)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
