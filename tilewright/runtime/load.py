"""Open an exported model."""

import ctypes
import os
from dataclasses import replace
from functools import partial
from io import BufferedReader
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.cpu.code import Code
from tilewright.runtime.cuda.code import has_host_code
from tilewright.runtime.files import archive
from tilewright.runtime.files.library import ELF_MAGIC, SealedLibrary
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.host.features import check_machine
from tilewright.runtime.module import Module

_TAR_MAGIC_AT, _TAR_MAGIC = 257, b"ustar"


def load_module(path: str | os.PathLike[str]) -> Module:
    """Load what `export_library` wrote. The file may be replaced or removed afterwards.

    It holds machine code, so trust it as you would a program: its checksums detect only damage.
    """
    return _open(as_path(path), to_run=True)


def read_module(path: str | os.PathLike[str]) -> Module:
    """As `load_module`, but no code is loaded yet, so the file may be for another machine."""
    return _open(as_path(path), to_run=False)


def _open(path: Path, *, to_run: bool) -> Module:
    try:
        with path.open("rb") as file:
            return _load(file, to_run)
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror or error}") from None
    except Error as error:
        raise Error(f"cannot load {path}: {error}") from None


def _load(file: BufferedReader, to_run: bool) -> Module:
    size = os.fstat(file.fileno()).st_size
    head = file.read(_TAR_MAGIC_AT + len(_TAR_MAGIC))
    library = None
    if head.startswith(ELF_MAGIC):
        library = SealedLibrary(file, size)
        reader = archive.Reader(file, library.archive_start, library.archive_end)
    elif head[_TAR_MAGIC_AT:] == _TAR_MAGIC:
        reader = archive.Reader(file, 0, size)
    else:
        raise Error(
            "it is not a .so or an uncompressed .tar from export_library, or it is damaged; "
            "for an ONNX model, use tw.compile"
        )
    if not to_run:
        return Module.from_artifact(reader.artifact())
    if reader.has_levels:
        return _load_levels(reader, library)
    machine = reader.machine()
    if machine.gpu:  # The GPU is checked at the first run.
        artifact = reader.artifact()
        linked = library and has_host_code(artifact) and library.load()
        return Module.from_artifact(artifact, partial(_address, linked) if linked else None)
    check_machine(machine)
    if library:
        artifact = reader.artifact()
        return Module.from_artifact(artifact, partial(_address, library.load()))
    # Linking comes first, so that LLVM and the weights are never in memory together.
    code = Code(artifact := reader.code())
    reader.check_weights()
    code.link_and_shrink()
    weights = reader.weights(artifact.program.weights, checked=True)
    return Module(replace(artifact, weights=weights), code)


def _load_levels(reader: archive.Reader, library: SealedLibrary | None) -> Module:
    artifact = reader.levels()
    check_machine(artifact.machine)
    code = Code(artifact, partial(_address, library.load()) if library else None)
    module = Module(artifact, code)
    if artifact.weights:  # This reads and checks them, so that runs no longer need the file.
        module.runner.weights.require_all()
    if not library:
        code.link_and_shrink()
    return module


def _address(library: ctypes.CDLL, symbol: str) -> int:
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol))
