"""A digest of a model's content, external data included, found without importing onnx."""

from __future__ import annotations

import hashlib
import mmap
import os
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, TypeAlias

from tilewright.onnx_files.external_data import data_file
from tilewright.onnx_files.wire_format import Data, fields
from tilewright.runtime.host.threads import in_parallel

if TYPE_CHECKING:
    import onnx

Model: TypeAlias = "str | os.PathLike[str] | bytes | onnx.ModelProto"

# For each message of onnx.proto, the numbers and types of the fields that lead to external data.
_WAYS_TO_DATA = {
    "ModelProto": {7: "GraphProto", 25: "FunctionProto"},
    "FunctionProto": {7: "NodeProto", 11: "AttributeProto"},
    "GraphProto": {1: "NodeProto", 5: "TensorProto", 15: "SparseTensorProto"},
    "NodeProto": {5: "AttributeProto"},
    "AttributeProto": {
        5: "TensorProto",
        6: "GraphProto",
        10: "TensorProto",
        11: "GraphProto",
        22: "SparseTensorProto",
        23: "SparseTensorProto",
    },
    "SparseTensorProto": {1: "TensorProto", 2: "TensorProto"},
    "TensorProto": {13: "StringStringEntryProto"},
}
# Threads hash parts of this size separately, each reading a chunk that stays in its cache.
_PART, _CHUNK = 4 << 20, 256 << 10


def _digest(size: int, chunk_at: Callable[[int], bytes | memoryview]) -> bytes:
    def digest_from(start: int) -> bytes:
        part = hashlib.sha256()
        for at in range(start, min(start + _PART, size), _CHUNK):
            part.update(chunk_at(at))
        return part.digest()

    return hashlib.sha256(b"".join(in_parallel(digest_from, range(0, size, _PART)))).digest()


def file_digest(file: BinaryIO) -> bytes:
    size = os.fstat(descriptor := file.fileno()).st_size
    return _digest(size, lambda at: os.pread(descriptor, _CHUNK, at))


class ModelDigest:
    """Raises `OSError` or `ValueError` for a model that is unreadable or not binary ONNX.

    The bulk of its files is read only for `value`, which may raise `OSError` too.
    """

    def __init__(self, model: Model) -> None:
        self._hash = hashlib.sha256()
        self._stamps: dict[Path, tuple[int, ...]] = {}
        self._locations: set[str] = set()
        self._files: list[Path] = []
        path = None
        if isinstance(model, str | os.PathLike):
            path = Path(model)
            self._watch(path)
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                # This comes first, so that a large file of another kind fails before it is read.
                self._find_locations("ModelProto", data, 0, len(data))
            self._add_file(path)
        elif isinstance(model, bytes):
            self._add_serialized("ModelProto", model)
        elif type(model).__name__ == "ModelProto":
            self._add_message(model)
        else:
            raise ValueError(f"a {type(model).__name__} is not an ONNX model")
        for location in sorted(self._locations):
            if path is None:
                raise ValueError("a model with external data needs its path")
            data_file(path, location)
            # By its name, not the file's: a link that is pointed elsewhere is a change too.
            self._add_file(path.parent / location)
        self.outline = [self._hash.hexdigest(), *(self._stamps[x][1] for x in self._files)]
        """Known at once, and equal for equal models. It has the files' sizes."""

    @cached_property
    def value(self) -> str:
        whole = self._hash.copy()
        for path in self._files:
            with path.open("rb") as file:
                whole.update(file_digest(file))
        return whole.hexdigest()

    def still_holds(self) -> bool:
        """False if one of the model's files has changed since it was read."""
        try:
            return all(_stamp(path) == stamp for path, stamp in self._stamps.items())
        except OSError:
            return False

    def _watch(self, path: Path) -> None:
        if not path.is_file():
            raise ValueError(f"{path} is not a regular file")  # A pipe can be read only once.
        self._stamps.setdefault(path, _stamp(path))

    def _add_file(self, path: Path) -> None:
        self._watch(path)
        self._files.append(path)

    def _add_serialized(self, kind: str, data: bytes) -> None:
        self._hash.update(_digest(len(data), lambda at: memoryview(data)[at : at + _CHUNK]))
        self._find_locations(kind, data, 0, len(data))

    def _add_message(self, message: Any) -> None:
        """Node by node and tensor by tensor, so that the weights are never all copied at once."""
        for field, value in message.ListFields():
            self._hash.update(f"({field.full_name})".encode())
            if field.message_type is None:
                self._hash.update(repr(value).encode())
            elif field.name == "graph":
                self._add_message(value)
            else:
                for item in [value] if hasattr(value, "ListFields") else value:
                    self._add_serialized(field.message_type.name, item.SerializeToString())

    def _find_locations(self, kind: str, data: Data, start: int, end: int) -> None:
        ways = _WAYS_TO_DATA.get(kind)
        # Searching a node's bytes is far quicker than taking it apart.
        if ways is None or (kind == "NodeProto" and data.find(b"location", start, end) < 0):
            return
        for number, _, first, last in fields(data, start, end):
            if ways.get(number) == "StringStringEntryProto":
                entry = {part: data[a:b] for part, _, a, b in fields(data, first, last)}
                if entry.get(1) == b"location":
                    self._locations.add(entry.get(2, b"").decode())
            elif number in ways:
                self._find_locations(ways[number], data, first, last)


def _stamp(path: Path) -> tuple[int, ...]:
    status = path.stat()
    # The last of these moves even if a writer restores the date, as `cp -p` does.
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
