"""Replace a file in one step, so that a reader sees the old one or the new one, never a part."""

import fcntl
import os
import shutil
import stat
import tempfile
import time
from collections.abc import Generator
from contextlib import contextmanager, suppress
from pathlib import Path

from tilewright.errors import Error

STAGING_PREFIX = ".tilewright-"
_STAGING_SUFFIX = ".unfinished"
_LOCK = "lock"
# A folder with no lock file is abandoned at this age. A live one lacks it only for a moment.
_UNLOCKED_SECONDS = 3600
_ACCESS_LIST = "system.posix_acl_access"


@contextmanager
def scratch_folder(parent: Path) -> Generator[Path]:
    """A private temporary folder. Any that killed processes left in `parent` are removed first."""
    with suppress(OSError):
        for other in parent.glob(f"{STAGING_PREFIX}*{_STAGING_SUFFIX}"):
            if _is_abandoned(other):
                shutil.rmtree(other, ignore_errors=True)
    with (
        tempfile.TemporaryDirectory(_STAGING_SUFFIX, STAGING_PREFIX, parent) as folder,
        open(claim := Path(folder, "claim"), "wb") as lock,
    ):
        with suppress(OSError):  # Where there are no locks, nobody else can take it either.
            fcntl.flock(lock, fcntl.LOCK_EX)
        claim.rename(claim.with_name(_LOCK))  # Named last, so nobody finds it unlocked.
        yield Path(folder)


def _is_abandoned(folder: Path) -> bool:
    """True if its lock is free: the system releases a process's locks however it ends."""
    with suppress(OSError):
        if not (folder / _LOCK).exists():
            return time.time() - folder.stat().st_mtime > _UNLOCKED_SECONDS
        with open(folder / _LOCK, "r+b") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


@contextmanager
def replacing(path: Path, *, durable: bool = True) -> Generator[Path]:
    """Yields where to write the file, in a scratch folder of its own on the same file system.

    The result is a new inode, so a process that has the old file open or mapped is undisturbed.
    It has the old file's permissions. Without `durable`, a power cut may leave it incomplete.
    """
    path = Path(os.path.realpath(path))  # Write through a symbolic link, as `open` does.
    with scratch_folder(path.parent) as folder:
        staged = folder / "staged"
        yield staged
        with staged.open("rb") as file:
            with suppress(FileNotFoundError):
                _copy_permissions(path, file.fileno())
            if durable:
                os.fsync(file.fileno())
        os.replace(staged, path)


def _copy_permissions(old: Path, new: int) -> None:
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only a member may set the group, and only root the owner.
            os.chown(new, owner, group)
    with suppress(OSError):
        os.removexattr(new, _ACCESS_LIST)  # Drop the list inherited from the folder.
    with suppress(OSError):
        os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    mode = status.st_mode & 0o777
    if os.stat(new).st_gid != status.st_gid:  # Another group gets only what everybody had.
        mode &= ~stat.S_IRWXG | (mode & stat.S_IRWXO) << 3
    if mode != stat.S_IMODE(os.stat(new).st_mode):  # A file system without modes refuses chmod.
        os.chmod(new, mode)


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
