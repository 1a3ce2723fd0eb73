"""Inputs from .npy, .npz and ONNX .pb files, and outputs to .npz.

Neither of NumPy's formats has bfloat16, so float32 stands in for it both ways.
"""

import io
import re
import zipfile
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files.atomic import writing
from tilewright.runtime.program.program import TensorInfo
from tilewright.runtime.tensors.tensor import narrowed


def read_inputs(texts: Sequence[str], inputs: Sequence[TensorInfo]) -> dict[str, Array]:
    feeds: dict[str, Array] = {}
    for text in texts:
        # Names and paths may both hold "=", so the model's own names decide where to split.
        named = [info.name for info in inputs if text.startswith(f"{info.name}=")]
        name = max(named, key=len, default=None)
        path = Path(text if name is None else text[len(name) + 1 :])
        if name is None and "=" in text and not path.exists():
            names = ", ".join(f"'{info.name}'" for info in inputs)
            raise Error(f"--input '{text}' names neither a file nor one of the inputs {names}")
        arrays = _arrays(path, name, [info.name for info in inputs])
        if repeated := sorted(feeds.keys() & arrays.keys()):
            raise Error(f"input '{repeated[0]}' is given again by {path}; pass it once")
        feeds |= arrays
    for info in inputs:
        if info.dtype == "bfloat16" and info.name in feeds and feeds[info.name].dtype == np.float32:
            what = f"input '{info.name}'"
            feeds[info.name] = narrowed(feeds[info.name], dtypes.to_numpy(info.dtype), what)
    return feeds


def _arrays(path: Path, name: str | None, names: Sequence[str]) -> dict[str, Array]:
    if path.suffix.lower() == ".pb":
        own, array = _read_tensor_proto(path)
        return {name or (own if own in names else _input_for(path, names)): array}
    arrays = _read_folder(path, names) if path.is_dir() else _read_numpy(path)
    if not isinstance(arrays, dict):
        return {name or _input_for(path, names): arrays}
    if name is not None:
        raise Error(f"{path} names its own arrays; pass it without '{name}='")
    return arrays


def _input_for(path: Path, names: Sequence[str]) -> str:
    """Which input a file is for: the only one, the one of its name, or number N for `input_N`."""
    if len(names) == 1:
        return names[0]
    numbered = re.fullmatch(r"input_([0-9]+)", path.stem)
    if path.stem not in names and numbered and int(numbered[1]) < len(names):
        return names[int(numbered[1])]
    return path.stem


def _read_folder(folder: Path, names: Sequence[str]) -> dict[str, Array]:
    """Reads a `test_data_set_N` folder, as ONNX's tests and model zoo have."""
    if not (paths := sorted(folder.glob("input_*.pb"))):
        raise Error(f"the folder {folder} has no input_N.pb files; name the files themselves")
    return {key: array for path in paths for key, array in _arrays(path, None, names).items()}


def _read_tensor_proto(path: Path) -> tuple[str, Array]:
    import onnx
    from google.protobuf.message import DecodeError

    from tilewright.frontend.model.loading import Source

    try:
        tensor = onnx.TensorProto.FromString(path.read_bytes())
        return tensor.name, Source(onnx.ModelProto(), path).array(tensor)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    except (DecodeError, Error) as error:
        raise Error(
            f"cannot read {path} as an ONNX TensorProto ({error}); write one with onnx.save_tensor"
        ) from None


def _read_numpy(path: Path) -> Array | dict[str, Array]:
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
    with writing(path) as staged:
        if staged == path:  # A device such as /dev/null, in which zipfile could not seek.
            _write_archive(buffer := io.BytesIO(), outputs)
            path.write_bytes(buffer.getbuffer())
        else:
            _write_archive(staged, outputs)


def _write_archive(file: Path | io.BytesIO, outputs: Mapping[str, Array]) -> None:
    # numpy.savez takes the names as keywords, and would mistake an output called "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in outputs.items():
            stored = array.astype(np.float32) if array.dtype.name == "bfloat16" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, stored, allow_pickle=False)
