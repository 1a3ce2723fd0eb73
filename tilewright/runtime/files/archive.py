"""An artifact as an uncompressed tar archive, which is a `.tar`, a cache entry or part of a `.so`.

Nothing is ever extracted to disk. Weights go straight between the file and their final memory.
"""

import json
import math
import posixpath
import re
import tarfile
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from io import BufferedReader
from operator import call
from typing import Any, BinaryIO, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.runtime.files import plain
from tilewright.runtime.files.checksums import CHUNK, read_with_crc
from tilewright.runtime.files.problems import Damaged, check_version, version_of
from tilewright.runtime.files.validate import validate
from tilewright.runtime.host.memory import aligned_empty
from tilewright.runtime.host.threads import in_parallel
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.runtime.program.program import Program, WeightInfo
from tilewright.runtime.program.work import Work

_FORMAT = "tilewright"
_MANIFEST, _CHECKSUMS, _WEIGHTS = "manifest.json", "checksums.json", "weights.bin"
_WORK, _HOST = "work.json", "host.o"
_END = bytes(2 * tarfile.BLOCKSIZE)
# Where a header's checksum is, and its form. `tarfile` ignores stray bytes in that field.
_HEADER_SUM_AT, _HEADER_SUM = 148, re.compile(rb"[0-7]{6}(\0 |[0-7]\0)")
_WEIGHT_ALIGNMENT = 64


@dataclass(frozen=True)
class Extent:
    """Where a member's data lies, counted from the start of the archive."""

    offset: int
    size: int
    crc: int


def weight_offsets(weights: Sequence[WeightInfo]) -> list[int]:
    """Where each weight starts in the weights member, and last where the member ends."""
    offsets = [0]
    for weight in weights:
        size = _size(weight)
        offsets.append(offsets[-1] + size + -size % _WEIGHT_ALIGNMENT)
    return offsets


def _size(weight: WeightInfo) -> int:
    return math.prod(weight.shape) * dtypes.itemsize(weight.dtype)


def write(file: BinaryIO, artifact: Artifact) -> Extent | None:
    """Returns where the weights went, unless the artifact has none."""
    members: dict[str, Extent] = {}
    position = 0

    def add(name: str, size: int, pieces: Sequence[bytes | memoryview]) -> None:
        nonlocal position
        header = tarfile.TarInfo(name)  # It has no date or owner, so exports are reproducible.
        header.size = size
        offset = position + file.write(header.tobuf(tarfile.GNU_FORMAT))
        jobs = [partial(_crc, pieces), lambda: sum(map(file.write, _chunks(pieces)))]
        crc, _ = in_parallel(call, jobs) if name == _WEIGHTS else map(call, jobs)
        position = offset + size + file.write(bytes(-size % tarfile.BLOCKSIZE))
        members[name] = Extent(offset, size, crc)

    for name, data in (
        (_MANIFEST, plain.dumps({"format": _FORMAT, "version": version_of(artifact)})),
        ("machine.json", plain.dumps(artifact.machine)),
        ("program.json", plain.dumps(artifact.program)),
        ("code.o", artifact.code),
        ("support.o", artifact.support),
        ("source.txt", artifact.source.encode()),
        (_WORK, plain.dumps(tuple(artifact.work))),
    ):
        add(name, len(data), [data])
    if artifact.host:
        add(_HOST, len(artifact.host), [artifact.host])
    if artifact.weights:
        add(_WEIGHTS, weight_offsets(artifact.program.weights)[-1], [*_weight_pieces(artifact)])
    checksums = plain.dumps({name: extent.crc for name, extent in members.items()})
    add(_CHECKSUMS, len(checksums), [checksums])
    file.write(_END)
    return members.get(_WEIGHTS)


def _weight_pieces(artifact: Artifact) -> Iterator[bytes | memoryview]:
    for info, array in zip(artifact.program.weights, artifact.weights, strict=True):
        assert array.nbytes == _size(info), f"weight {info.name} does not match its description"
        yield array.reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % _WEIGHT_ALIGNMENT)


def _chunks(pieces: Sequence[bytes | memoryview]) -> Iterator[bytes | memoryview]:
    """Linux caches a write of megabytes in pages that large, which can be slow to come by."""
    return (piece[at : at + CHUNK] for piece in pieces for at in range(0, len(piece), CHUNK))


def _crc(pieces: Sequence[bytes | memoryview]) -> int:
    return reduce(lambda crc, piece: zlib.crc32(piece, crc), pieces, 0)


class _StoredWork(Sequence[Work]):
    """Parsed on first use: only profiling needs it, and it can be larger than the program."""

    def __init__(self, text: bytes, kernels: int) -> None:
        self._text, self._kernels = text, kernels

    def __len__(self) -> int:
        return len(self._parsed)

    def __getitem__(self, index: Any) -> Any:
        return cast(Any, self._parsed[index])

    @cached_property
    def _parsed(self) -> tuple[Work, ...]:
        try:
            work = plain.loads(tuple[Work, ...], self._text)
            if len(work) not in (0, self._kernels):
                raise ValueError(f"it describes {len(work)} kernels, not {self._kernels}")
        except ValueError as error:
            raise Damaged(f"the library's {_WORK} is malformed: {error}") from None
        return work


class Reader:
    """Reads the archive that lies between two offsets of a file. Its methods raise `Damaged`."""

    def __init__(self, file: BufferedReader, start: int, end: int) -> None:
        self._file = file
        self._members = self._list(start)
        # The version comes first, since a later one may keep its checksums in another way.
        manifest = self._json(_MANIFEST)
        if manifest.get("format") != _FORMAT:
            raise Damaged("it is an archive, but not of a compiled model")
        check_version(manifest.get("version"))
        self._checksums = self._json(_CHECKSUMS)
        self._check_padding(end)
        if unlisted := self._members.keys() - self._checksums.keys() - {_CHECKSUMS}:
            raise Damaged(f"it has no checksum for {min(unlisted)!r}")
        self._checked(_MANIFEST)

    def machine(self) -> Machine:
        with self._parsing("machine.json") as data:
            return plain.loads(Machine, data)

    def artifact(self) -> Artifact:
        artifact = self.code()
        return replace(artifact, weights=self.weights(artifact.program.weights))

    def check_weights(self) -> None:
        """Without holding them in memory."""
        if _WEIGHTS in self._checksums:
            self._read_weights(None)

    def _read_weights(self, into: memoryview | None) -> None:
        size = self._seek(_WEIGHTS)
        try:
            self._check(_WEIGHTS, read_with_crc(self._file.fileno(), self._file.tell(), size, into))
        except EOFError:
            raise Damaged("it is truncated") from None

    def code(self) -> Artifact:
        """The artifact without its weights."""
        with self._parsing("program.json") as data:
            program = plain.loads(Program, data)
            validate(program)
        return Artifact(
            program=program,
            machine=self.machine(),
            code=self._checked("code.o"),
            support=self._checked("support.o"),
            weights=(),
            source=self._checked("source.txt").decode(errors="replace"),
            work=_StoredWork(self._checked(_WORK), len(program.kernels))
            if _WORK in self._checksums
            else (),
            host=self._checked(_HOST) if _HOST in self._checksums else b"",
        )

    @contextmanager
    def _parsing(self, name: str) -> Generator[bytes]:
        try:
            yield self._checked(name)
        except ValueError as error:
            raise Damaged(f"its {name} is malformed: {error}") from None

    def _list(self, start: int) -> dict[str, tarfile.TarInfo]:
        self._file.seek(start)
        try:
            with tarfile.open(fileobj=self._file, mode="r:") as tar:
                entries = tar.getmembers()
        except (tarfile.TarError, ValueError) as error:
            raise Damaged(f"it is truncated or damaged ({error})") from None
        members: dict[str, tarfile.TarInfo] = {}
        for entry in entries:
            name = posixpath.normpath(entry.name)
            if name.partition("/")[0] in ("", ".."):
                raise Damaged(f"its member {entry.name!r} escapes the archive's folder")
            self._file.seek(entry.offset_data - tarfile.BLOCKSIZE + _HEADER_SUM_AT)
            if not _HEADER_SUM.fullmatch(self._file.read(8)):
                raise Damaged(f"it was altered in the header of {entry.name!r}")
            if entry.isfile():
                members[name] = entry
            elif not entry.isdir():
                raise Damaged(f"its member {entry.name!r} is a link or a device, not a file")
        return members

    def _check_padding(self, end: int) -> None:
        """What no checksum covers must be zeros, the end-of-archive mark included."""
        ends = sorted(member.offset_data + member.size for member in self._members.values())
        if end - ends[-1] < -ends[-1] % tarfile.BLOCKSIZE + len(_END):
            raise Damaged("it is truncated")
        for start in ends:
            self._file.seek(start)
            size = end - start if start == ends[-1] else -start % tarfile.BLOCKSIZE
            if self._file.read(size).strip(b"\0"):
                raise Damaged("it was altered between its members")

    def _seek(self, name: str) -> int:
        """Go to a member's data, and return its size."""
        if name not in self._members:
            raise Damaged(f"it has no {name}, so it is truncated, or not a compiled model")
        self._file.seek(self._members[name].offset_data)
        return self._members[name].size

    def _json(self, name: str) -> dict[str, object]:
        try:
            return {**json.loads(self._file.read(self._seek(name)))}
        except (ValueError, TypeError, RecursionError):
            raise Damaged(f"its {name} is malformed") from None

    def _checked(self, name: str) -> bytes:
        data = self._file.read(self._seek(name))
        self._check(name, zlib.crc32(data))
        return data

    def _check(self, name: str, crc: int) -> None:
        if crc != self._checksums.get(name):
            raise Damaged(f"it was altered: the checksum of {name} does not match")

    def weights(self, infos: Sequence[WeightInfo], checked: bool = False) -> tuple[Array, ...]:
        """Copied to huge pages. A mapping would have none, and crash if the file later shrank."""
        if _WEIGHTS not in self._checksums:
            return ()
        *offsets, total = weight_offsets(infos)
        if self._seek(_WEIGHTS) != total:
            raise Damaged(f"its {_WEIGHTS} does not have the {total} bytes that the program needs")
        block = aligned_empty((total,), np.uint8, shared=False)
        if checked:
            self._file.readinto(block.data)
        else:
            self._read_weights(block.data)
        return tuple(
            block[at : at + _size(info)].view(dtypes.to_numpy(info.dtype)).reshape(info.shape)
            for at, info in zip(offsets, infos)
        )
