"""The files that one session has uploaded."""

import os
import shutil
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.tensors.weights import some_of


class Uploads:
    """An upload is staged, and then renamed: whole or not at all, and never over a mapped file."""

    def __init__(self, root: Path, limit: int | None) -> None:
        self.folder = root / "files"
        self.folder.mkdir()
        self._staging = root / "staging"
        self._limit = limit
        self._name = Path()
        self._owed: dict[str, int] = {}
        """For each file of the upload in progress, the bytes that are yet to come."""
        self._sources: dict[Path, Path] = {}

    def begin(self, name: str, sizes: dict[str, int]) -> None:
        """`sizes` has each file by its path below `name`, which is `.` for a lone file."""
        _delete(self._staging)
        self._owed, self._name = {}, _inside(name)
        if self._limit is not None:
            size = sum(sizes.values())
            kept = _size(self.folder) - _size(self.folder / self._name)
            if kept + size > self._limit:
                raise Error(
                    f"cannot upload '{name}': its {size:,} bytes and the {kept:,} already there "
                    f"are over the server's limit of {self._limit:,}; remove earlier uploads, or "
                    "start the server with a higher --max-upload-mb"
                )
        with self._storing():
            for file in sizes:
                staged = self._staging if file == "." else self._staging / _inside(file)
                staged.parent.mkdir(parents=True, exist_ok=True)
                staged.touch()
        self._owed = dict(sizes)

    def append(self, file: str, data: bytes) -> None:
        with self._storing():
            if len(data) > self._owed.get(file, -1):
                raise self._changed()
            with (self._staging / file).open("ab") as staged:
                staged.write(data)
            self._owed[file] -= len(data)

    def finish(self, sources: Sequence[str]) -> str:
        """Returns the new path. `find` will also know it by `sources`, the client's own paths."""
        path = self.folder / self._name
        with self._storing():
            if any(self._owed.values()):
                raise self._changed()
            path.parent.mkdir(parents=True, exist_ok=True)
            _delete(path)
            self._staging.rename(path)
        self._owed = {}
        self._sources = {key: kept for key, kept in self._sources.items() if kept != path}
        self._sources |= dict.fromkeys(map(Path, sources), path)
        return str(path)

    def find(self, name: object) -> Path | None:
        """An upload by its name, its path here, or the client's path. Never another file."""
        given = as_path(name)
        for path in (self.folder / given, self._sources.get(given)):
            if path and Path(os.path.normpath(path)).is_relative_to(self.folder):  # noqa: SIM102
                if os.path.exists(path):
                    return path
        return None

    def require(self, name: object) -> Path:
        if (path := self.find(name)) is None or path.samefile(self.folder):
            raise Error(
                f"'{name}' was not uploaded in this session, which has "
                f"{some_of(sorted(os.listdir(self.folder)))}; call upload first"
            )
        return path

    def remove(self, name: object) -> None:
        _delete(self.require(name))

    def _changed(self) -> Error:
        return Error(f"cannot upload '{self._name}': its size changed meanwhile; upload it again")

    @contextmanager
    def _storing(self) -> Generator[None]:
        try:
            yield
        except (Error, OSError) as error:
            self._owed = {}
            _delete(self._staging)
            if isinstance(error, Error):
                raise
            raise Error(
                f"cannot store '{self._name}' on the server: {error.strerror}; choose another "
                "name, or make room in the server's TMPDIR"
            ) from None


def _inside(name: str) -> Path:
    path = as_path(name)
    if path.is_absolute() or ".." in path.parts or not path.parts:
        raise Error(
            f"cannot upload to {name!r}, which is not inside the session's folder; use a name "
            "such as 'model.so'"
        )
    return path


def _size(path: Path) -> int:
    paths = path.rglob("*") if os.path.isdir(path) else [path]
    return sum(os.path.getsize(file) for file in paths if os.path.isfile(file))


def _delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
