"""Reading a model and its tensors. External data is mapped, so that only what is used is read."""

import math
import os
from collections.abc import Container, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import BinaryIO, TypeAlias

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import TensorProto, helper, numpy_helper

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.frontend.model.formats import HEAD_BYTES, LFS_POINTER, other_format
from tilewright.frontend.model.limits import check_graph, check_shape
from tilewright.frontend.model.names import with_text_names
from tilewright.frontend.model.parsing import OWN_FILE, parse
from tilewright.onnx_files.external_data import OutsideError, data_file
from tilewright.onnx_files.wire_format import Data
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.host.mapped_files import MappedFile

Model: TypeAlias = str | os.PathLike[str] | bytes | onnx.ModelProto

USE_THE_PROVIDER = (
    "run the model in ONNX Runtime after tilewright.ort.install(), which leaves to ONNX Runtime "
    "what Tilewright cannot compile"
)
"""The remedy for a valid model that needs something which Tilewright lacks."""

_LARGEST_FILE = (1 << 31) - 1

_DTYPES: dict[int, str] = {
    helper.np_dtype_to_tensor_dtype(dtypes.to_numpy(dtype)): dtype for dtype in dtypes.ALL
}
FLOAT_CODES = {code for code, dtype in _DTYPES.items() if dtype in dtypes.FLOATS}


def dtype_name(code: int, owner: str) -> str:
    if code not in _DTYPES:
        name = TensorProto.DataType.Name(code) if code in TensorProto.DataType.values() else code  # pyright: ignore
        remedy = f"; {USE_THE_PROVIDER}" if code and isinstance(name, str) else ""
        raise Error(
            f"{owner} has the element type {name}; "
            f"only bool, 8- to 64-bit integers and 16- to 64-bit floats are supported{remedy}"
        )
    return _DTYPES[code]


@dataclass
class Source:
    """A model, and the path from which its external data is found."""

    model: onnx.ModelProto
    path: Path | None
    _files: dict[str, Array] = field(default_factory=dict[str, Array])

    @cached_property
    def _functions(self) -> dict[tuple[str, str, str], onnx.FunctionProto]:
        return {(f.domain, f.name, f.overload): f for f in self.model.functions}

    def function_of(self, node: onnx.NodeProto) -> onnx.FunctionProto | None:
        """The function of the model's own that a node calls, if it calls one."""
        return self._functions.get((node.domain, node.op_type, node.overload))

    def _file(self, location: str, owner: str) -> Array:
        if location in self._files:
            return self._files[location]
        if not location:
            raise Error(f"{owner} has external data, but does not say which file it is in")
        if self.path is None:
            raise Error(
                f"{owner} has its data in the file {location!r}; "
                "pass the model's path, so that it can be found"
            )
        named = str(self.path.parent / location)
        try:
            path, mapped = data_file(self.path, location), np.empty(0, np.uint8)
            if path.stat().st_size:  # A pipe has no size, and opening it could wait for ever.
                with path.open("rb") as file:
                    mapped = np.frombuffer(MappedFile(file), np.uint8)
        except OutsideError as error:
            raise Error(f"{owner} cannot be read: {error}") from error
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", error)
            raise Error(f"cannot read {named!r}, the data of {owner}: {reason}") from error
        if other_format(mapped[:HEAD_BYTES].tobytes()) == LFS_POINTER:
            raise Error(f"{named!r}, the data of {owner}, is {LFS_POINTER}")
        self._files[location] = mapped
        return mapped

    def _external(self, tensor: TensorProto, size: int, owner: str) -> Array:
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location = os.fsdecode(entries.get("location", ""))
        start, length = int(entries.get("offset", 0)), int(entries.get("length", size))
        if start < 0 or length not in (0, size):  # As in ONNX Runtime, 0 stands for "not given".
            raise ValueError(f"it needs {size} bytes, but is given {length} from offset {start}")
        data = self._file(location, owner)[start : start + size]
        if data.size != size:
            raise Error(
                f"the data of {owner} is short: {location!r} has {data.size} of its {size} bytes; "
                "download or export that file again"
            )
        return data

    def array(self, tensor: TensorProto) -> Array:
        owner = f"tensor {tensor.name!r}"
        dtype, shape = dtypes.to_numpy(dtype_name(tensor.data_type, owner)), tuple(tensor.dims)
        check_shape(shape, owner)
        try:
            if tensor.data_location != TensorProto.EXTERNAL:
                array = numpy_helper.to_array(tensor)
            else:
                data = self._external(tensor, math.prod(shape) * dtype.itemsize, owner)
                array = data.view(dtype).reshape(shape)
        except ValueError as error:
            reason = error.__cause__ or error  # onnx adds a long guess at what went wrong.
            raise Error(
                f"the data of {owner} does not match its shape {list(shape)}: {reason}"
            ) from error
        if dtype == np.bool_:  # Kernels count on 0 and 1, and a file may have any byte.
            array = np.asarray(array.view(np.uint8) != 0)
        array.flags.writeable = False
        return array

    def dense(self, tensor: onnx.SparseTensorProto) -> Array:
        """A sparse tensor, with its zeros filled in."""
        owner, shape = f"sparse tensor {tensor.values.name!r}", tuple(tensor.dims)
        check_shape(shape, owner)
        values, indices = self.array(tensor.values), self.array(tensor.indices)
        array = np.zeros(shape, values.dtype)
        try:
            places = np.unravel_index(indices, shape) if indices.ndim == 1 else tuple(indices.T)
            if values.shape != indices.shape[:1] or (indices < 0).any():
                raise ValueError("each value needs one index, which is not negative")
            array.flat[np.ravel_multi_index(places, shape)] = values
        except (TypeError, ValueError) as error:
            raise Error(
                f"the indices of {owner} do not match its shape {list(shape)}: {error}"
            ) from error
        array.flags.writeable = False
        return array

    def initializers(
        self, graph: onnx.GraphProto, names: Container[str]
    ) -> Iterator[tuple[str, Array]]:
        """The named initializers. Others are not read, so they may have any type or no data."""
        yield from ((x.name, self.array(x)) for x in graph.initializer if x.name in names)
        sparse = (x for x in graph.sparse_initializer if x.values.name in names)
        yield from ((x.values.name, self.dense(x)) for x in sparse)


def load(model: Model | Source, *, portable: bool = False) -> Source:
    """Large initializers stay in the file, unless the model must be `portable` to other readers."""
    if isinstance(model, Source):
        return model
    if isinstance(model, onnx.ModelProto):
        source, label = Source(model, None), "the model"
    elif isinstance(model, bytes | bytearray | memoryview):
        source, label = _parsed(bytes(model), None, "the model", portable), "the model"
    elif isinstance(model, str | os.PathLike):  # pyright: ignore[reportUnnecessaryIsInstance]
        path, label = as_path(model), repr(os.fspath(model))
        try:
            with path.open("rb") as file:
                source = _parsed(_contents(file), path, label, portable)
        except OSError as error:
            raise Error(f"cannot read the model {label}: {error.strerror}") from error
    else:
        raise Error(
            "a model is a path, bytes, an onnx.ModelProto, a torch.export program "
            f"or an xDSL module, not {type(model).__name__}"
        )
    if not source.model.graph.output:
        raise Error(f"{label} is empty or truncated: it has no graph with outputs")
    if not source.model.opset_import:
        raise Error(f"{label} is truncated or too old: it does not say which opset it uses")
    check_graph(source.model, label)
    source.model = with_text_names(source.model)
    return source


def _contents(file: BinaryIO) -> Data:
    try:
        return MappedFile(file)
    except (OSError, ValueError):  # It is a pipe, or empty.
        return file.read()


def _parsed(data: Data, path: Path | None, label: str, portable: bool) -> Source:
    if what := other_format(data[:HEAD_BYTES]):
        raise Error(f"{label} is {what}")
    if len(data) > _LARGEST_FILE:
        raise Error(
            f"{label} has more than the 2 GB that an ONNX file can; if it is a model's external "
            "data, pass the .onnx file beside it"
        )
    try:
        if portable:
            return Source(onnx.ModelProto.FromString(bytes(data)), path)
        return Source(parse(data), path, _files={OWN_FILE: np.frombuffer(data, np.uint8)})
    except (DecodeError, ValueError) as error:
        raise Error(f"{label} is not an ONNX model, or is truncated") from error
