"""Reading a model and its tensors. External data is mapped, so that only what is used is read."""

import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, inliner, numpy_helper

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files.paths import as_path

Model: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

_DTYPES: dict[int, str] = {
    helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(dtype)): dtype for dtype in dtypes.ALL
}


def dtype_name(code: int, owner: str) -> str:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code  # pyright: ignore
        raise Error(
            f"{owner} has the element type {name}; "
            "only bool, 8- to 64-bit integers and 16- to 64-bit floats are supported"
        )
    return _DTYPES[code]


@dataclass
class Source:
    """A model, and the folder that its external data is in."""

    model: onnx.ModelProto
    folder: Path | None
    _files: dict[str, Array] = field(default_factory=dict[str, Array])

    def _file(self, location: str, owner: str) -> Array:
        if self.folder is None:
            raise Error(
                f"{owner} has its data in the file {location!r}; "
                "pass the model's path, so that it can be found"
            )
        # A link may lead anywhere, as those in a download cache do. The name itself may not.
        if os.path.isabs(location) or Path(os.path.normpath(location)).parts[:1] in ((), ("..",)):
            raise Error(
                f"{owner} has its data in {location!r}, which is outside the model's folder"
            )
        if location not in self._files:
            path = self.folder / location
            try:
                mapped = (
                    np.memmap(path, np.uint8, "r") if path.stat().st_size else np.empty(0, np.uint8)
                )
            except (OSError, ValueError) as error:
                raise Error(f"cannot read {str(path)!r}, the data of {owner}: {error}") from error
            self._files[location] = np.asarray(mapped)
        return self._files[location]

    def array(self, tensor: TensorProto) -> Array:
        owner = f"tensor {tensor.name!r}"
        dtype, shape = dtypes.to_numpy(dtype_name(tensor.data_type, owner)), tuple(tensor.dims)
        try:
            if min(shape, default=0) < 0:
                raise ValueError("a dimension is negative")
            if tensor.data_location != TensorProto.EXTERNAL:
                array = numpy_helper.to_array(tensor)
            else:
                entries = {entry.key: entry.value for entry in tensor.external_data}
                start, size = int(entries.get("offset", 0)), math.prod(shape) * dtype.itemsize
                data = self._file(entries.get("location", ""), owner)[
                    start : start + int(entries.get("length", size))
                ]
                if start < 0 or data.size != size:
                    raise ValueError(
                        f"{entries.get('location')!r} has {data.size} of its {size} bytes"
                    )
                array = data.view(dtype).reshape(shape)
        except ValueError as error:
            raise Error(
                f"the data of {owner} does not match its shape {list(shape)}: {error}"
            ) from error
        array.flags.writeable = False
        return array


def load(model: Model) -> Source:
    if isinstance(model, onnx.ModelProto):
        source, label = Source(model, None), "the model"
    elif isinstance(model, bytes | bytearray | memoryview):
        source, label = Source(_parse(bytes(model), "the model"), None), "the model"
    elif isinstance(model, str | os.PathLike):  # pyright: ignore[reportUnnecessaryIsInstance]
        path, label = as_path(model), repr(os.fspath(model))
        try:
            source = Source(_parse(path.read_bytes(), label), path.parent)
        except OSError as error:
            raise Error(f"cannot read the model {label}: {error.strerror}") from error
    else:
        raise Error(
            "a model is a path, bytes, an onnx.ModelProto or an xDSL module, "
            f"not {type(model).__name__}"
        )
    if not source.model.graph.output:
        raise Error(f"{label} is empty: it has no graph with outputs")
    if source.model.functions:
        try:
            source.model = inliner.inline_local_functions(source.model)
        except (RuntimeError, onnx.checker.ValidationError) as error:
            raise Error(f"cannot inline the functions of {label}: {error}") from error
    return source


def _parse(data: bytes, label: str) -> onnx.ModelProto:
    if data.startswith(b"version https://git-lfs"):
        raise Error(f"{label} is a Git LFS pointer; fetch the model with `git lfs pull`")
    if data.startswith((b"PK\x03\x04", b"\x80\x02")):
        raise Error(
            f"{label} is a zip archive or a PyTorch checkpoint; export it with torch.onnx.export"
        )
    try:
        return onnx.ModelProto.FromString(data)
    except DecodeError as error:
        raise Error(f"{label} is not an ONNX model, or is truncated") from error
