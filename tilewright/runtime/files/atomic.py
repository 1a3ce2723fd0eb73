"""Replace a file in one step, so that a reader sees the old one or the new one, never a part."""

import os
import tempfile
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from tilewright.errors import Error

STAGING_PREFIX = ".tilewright-"


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Generator[Path]:
    """Yields where to write the file, in a scratch folder of its own on the same file system.

    The result is a new inode, so a process that has the old file open or mapped is undisturbed.
    Without `durable`, a power cut may leave the file incomplete.
    """
    path = Path(os.path.realpath(path))  # Write through a symbolic link, as `open` does.
    with tempfile.TemporaryDirectory(prefix=STAGING_PREFIX, dir=path.parent) as folder:
        staged = Path(folder, "staged")
        yield staged
        if durable:
            with staged.open("rb") as file:
                os.fsync(file.fileno())
        os.replace(staged, path)


@contextmanager
def writing(path: Path) -> Generator[Path]:
    """As `replacing`, for a file that the user named: a failure is an `Error`.

    A device or a pipe, such as `/dev/stdout`, must not be replaced, and is written as it is.
    """
    try:
        if path.exists() and not path.is_file():
            yield path
        else:
            with replacing(path) as staged:
                yield staged
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
