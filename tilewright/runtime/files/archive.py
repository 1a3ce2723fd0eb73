"""An artifact as an uncompressed tar archive, which is a `.tar`, a cache entry or part of a `.so`.

Nothing is ever extracted to disk. Weights go straight between the file and their final memory.
"""

import json
import os
import posixpath
import re
import tarfile
import weakref
import zlib
from collections.abc import Generator, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial, reduce
from io import BufferedReader
from operator import call
from typing import Any, BinaryIO, cast

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files import plain
from tilewright.runtime.files.checksums import CHUNK, read_with_crc
from tilewright.runtime.files.problems import Damaged, check_version, version_of
from tilewright.runtime.files.validate import validate, validate_sources, validate_weights
from tilewright.runtime.host.features import best_level
from tilewright.runtime.host.threads import in_parallel
from tilewright.runtime.host.weight_blocks import (
    WEIGHT_ALIGNMENT,
    empty_weights,
    weight_offsets,
    weight_size,
)
from tilewright.runtime.program.artifact import Artifact, Level, Levels, Machine
from tilewright.runtime.program.program import Program, WeightInfo
from tilewright.runtime.program.work import Work

_FORMAT = "tilewright"
_MANIFEST, _CHECKSUMS, _WEIGHTS = "manifest.json", "checksums.json", "weights.bin"
_WORK, _HOST, _LEVELS = "work.json", "host.o", "levels.json"
_SOURCES, _PACKING = "sources.json", "packing/"
_END = bytes(2 * tarfile.BLOCKSIZE)
# Where a header's checksum is, and its form. `tarfile` ignores stray bytes in that field.
_HEADER_SUM_AT, _HEADER_SUM = 148, re.compile(rb"[0-7]{6}(\0 |[0-7]\0)")


@dataclass(frozen=True)
class Extent:
    """Where a member's data lies, counted from the start of the archive."""

    offset: int
    size: int
    crc: int


@dataclass(frozen=True)
class _LevelsMember:
    target: str
    folders: tuple[str, ...]
    """That of each level's members, the best first."""
    weights: tuple[WeightInfo, ...]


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

    manifest = plain.dumps({"format": _FORMAT, "version": version_of(artifact)})
    add(_MANIFEST, len(manifest), [manifest])
    for name, data in _levels_members(artifact.levels) if artifact.levels else _members(artifact):
        add(name, len(data), [data])
    if artifact.weights:
        add(_WEIGHTS, weight_offsets(artifact.stored)[-1], [*_weight_pieces(artifact)])
    checksums = plain.dumps({name: extent.crc for name, extent in members.items()})
    add(_CHECKSUMS, len(checksums), [checksums])
    file.write(_END)
    return members.get(_WEIGHTS)


def _members(artifact: Artifact, folder: str = "") -> Iterator[tuple[str, bytes]]:
    yield f"{folder}machine.json", plain.dumps(artifact.machine)
    yield f"{folder}program.json", plain.dumps(artifact.program)
    yield f"{folder}code.o", artifact.code
    if not folder:
        yield "support.o", artifact.support
    yield f"{folder}source.txt", artifact.source.encode()
    yield folder + _WORK, plain.dumps(tuple(artifact.work))
    if artifact.host:
        yield _HOST, artifact.host


def _levels_members(levels: Levels) -> Iterator[tuple[str, bytes]]:
    folders = tuple(f"levels/{n}/" for n in range(len(levels.each)))
    yield _LEVELS, plain.dumps(_LevelsMember(levels.target, folders, levels.weights))
    yield "support.o", levels.each[0].artifact.support
    for folder, level in zip(folders, levels.each):
        for inner, part in ((folder, level), (folder + _PACKING, level.packing)):
            if part:
                yield from _members(part.artifact, inner)
                yield inner + _SOURCES, plain.dumps(part.sources)


def _weight_pieces(artifact: Artifact) -> Iterator[bytes | memoryview]:
    for info, array in zip(artifact.stored, artifact.weights, strict=True):
        assert array.nbytes == weight_size(info), f"{info.name} does not match its description"
        yield array.reshape(-1).view(np.uint8).data
        yield bytes(-array.nbytes % WEIGHT_ALIGNMENT)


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


def _read_weights(descriptor: int, extent: Extent, into: memoryview | None) -> None:
    try:
        crc = read_with_crc(descriptor, extent.offset, extent.size, into)
    except EOFError:
        raise Damaged("it is truncated") from None
    if crc != extent.crc:
        raise Damaged(f"it was altered: the checksum of {_WEIGHTS} does not match")


class _WeightsInFile(Sequence[Array]):
    """Read anew at each use, so that only the packed form of the weights stays in memory.

    The file is kept open, so it may be removed or replaced, but not written over.
    """

    def __init__(self, descriptor: int, extent: Extent, infos: Sequence[WeightInfo]) -> None:
        self._descriptor, self._extent, self._infos = os.dup(descriptor), extent, infos
        weakref.finalize(self, os.close, self._descriptor)

    def __len__(self) -> int:
        return len(self._infos)

    def __getitem__(self, index: Any) -> Any:
        return cast(Any, tuple(self)[index])

    def __iter__(self) -> Iterator[Array]:
        block, arrays = empty_weights(self._infos)
        try:
            _read_weights(self._descriptor, self._extent, block.data)
        except OSError as error:
            raise Error(f"cannot read the library's weights: {error.strerror}") from None
        except Damaged as error:
            raise Error(f"cannot read the library's weights: {error}, and load it anew") from None
        return iter(arrays)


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

    @property
    def has_levels(self) -> bool:
        return _LEVELS in self._checksums

    def machine(self, folder: str = "") -> Machine:
        with self._parsing(f"{folder}machine.json") as data:
            return plain.loads(Machine, data)

    def artifact(self) -> Artifact:
        if self.has_levels:
            self.check_weights()
            return self.levels()
        artifact = self.code()
        return replace(artifact, weights=self.weights(artifact.program.weights))

    def check_weights(self) -> None:
        """Without holding them in memory."""
        if _WEIGHTS in self._checksums:
            _read_weights(self._file.fileno(), self._weights_extent(), None)

    def _weights_extent(self, infos: Sequence[WeightInfo] | None = None) -> Extent:
        """Also goes to the weights, and checks that there are as many bytes as `infos` need."""
        size = self._seek(_WEIGHTS)
        if infos is not None and size != (total := weight_offsets(infos)[-1]):
            raise Damaged(f"its {_WEIGHTS} does not have the {total} bytes that the program needs")
        return Extent(self._file.tell(), size, cast(int, self._checksums[_WEIGHTS]))

    def levels(self) -> Artifact:
        """The artifact, whose weights are read and checked only when they are used."""
        with self._parsing(_LEVELS) as data:
            listed = plain.loads(_LevelsMember, data)
            validate_weights(infos := listed.weights)
            if not listed.folders:
                raise ValueError("it lists no level")
        weights: Sequence[Array] = ()
        if _WEIGHTS in self._checksums:
            weights = _WeightsInFile(self._file.fileno(), self._weights_extent(infos), infos)
        each = tuple(self._level(folder, infos) for folder in listed.folders)
        return best_level(Levels(listed.target, infos, each), weights)

    def _level(self, folder: str, stored: Sequence[WeightInfo]) -> Level:
        packs = folder + _PACKING + _SOURCES in self._checksums
        packing = self._level(folder + _PACKING, stored) if packs else None
        with self._parsing(folder + _SOURCES) as data:
            level = Level(self.code(folder), plain.loads(tuple[int, ...], data), packing)
            validate_sources(level, stored)
        return level

    def code(self, folder: str = "") -> Artifact:
        """The artifact without its weights. `folder` is that of a level."""
        with self._parsing(f"{folder}program.json") as data:
            program = plain.loads(Program, data)
            validate(program)
        return Artifact(
            program=program,
            machine=self.machine(folder),
            code=self._checked(f"{folder}code.o"),
            support=self._checked("support.o"),
            weights=(),
            source=self._checked(f"{folder}source.txt").decode(errors="replace"),
            work=_StoredWork(self._checked(folder + _WORK), len(program.kernels))
            if folder + _WORK in self._checksums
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
        extent = self._weights_extent(infos)
        block, arrays = empty_weights(infos)
        if checked:
            self._file.readinto(block.data)
        else:
            _read_weights(self._file.fileno(), extent, block.data)
        return arrays
