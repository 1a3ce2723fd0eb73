"""The compile cache: a folder of files, each named by a digest of all that went into it.

Processes share the folder without a lock. An entry is renamed into place once it is complete, and
is checked when it is read. Removing an entry does not disturb a process that has it open.
"""

import contextlib
import hashlib
import importlib.util
import json
import os
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import cache, partial
from pathlib import Path

from tilewright.compiler.model_digest import Model, ModelDigest
from tilewright.errors import Error
from tilewright.runtime.files import archive
from tilewright.runtime.files.atomic import replacing
from tilewright.runtime.host.threads import Crew, switching_often
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact

_DEFAULT_LIMIT_MB = 4096
# The folder may be shared with the user's own files, so only names of this form are ever removed.
_EVICTED = (".tilewright.tar", ".tilewright.so", ".tilewright.json", ".tilewright.graph")
ARCHIVE, LIBRARY, PLAN, GRAPH = _EVICTED
PROVIDER = ".provider.so"
"""ONNX Runtime's plug-in is small and is never removed, since programs keep its path."""
_SOURCE_SUFFIXES = (".py", ".ll", ".c", ".h", ".cuh")
_DEPENDENCIES = {
    **{name: name for name in ("llvmlite", "ml_dtypes", "numpy", "onnx", "xdsl")},
    "nvidia": "nvidia_cuda_*",
}
"""The packages whose versions are in the key, each with a glob for its distributions' names."""
_KEPT_OUT = ContextVar("kept_out", default=0)


def keep_out() -> None:
    """Keeps the current compile out of the cache, as when a custom operator's function runs."""
    _KEPT_OUT.set(_KEPT_OUT.get() + 1)


def times_kept_out() -> int:
    return _KEPT_OUT.get()


def entry_for(key: object, suffix: str) -> Path | None:
    """Where the file for a JSON key is or would be, unless the cache is off."""
    if (folder := _folder()) is None:
        return None
    _limit()  # A bad setting is reported before the work that it would waste.
    text = json.dumps([key, _compiler_digest()], sort_keys=True)
    return folder / (hashlib.sha256(text.encode()).hexdigest() + suffix)


def store(entry: Path, write: Callable[[Path], object], size: int = 0) -> bool:
    """Has `write` make an entry of about `size` bytes, in a temporary folder. Says if it did."""
    if size >= (limit := _limit()):
        return False
    try:
        # Entries are code that this user will run, so nobody else may write there.
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with replacing(entry, durable=entry.name.endswith(PROVIDER)) as staged:
            write(staged)
        _evict(entry.parent, limit)
    except OSError:  # A full or read-only disk costs only time.
        return False
    return entry.exists()


def cached(model: Model, options: Mapping[str, object], build: Callable[[], Artifact]) -> Module:
    """Returns the cached module for a model and options, or else calls `build` and stores that.

    `options` is JSON with everything else that the result depends on. It must name the actual CPU,
    since machines that share a folder may mean different CPUs by `llvm`.
    """
    return Module.from_artifact(_artifact(model, options, build))


def _artifact(
    model: Model, options: Mapping[str, object], build: Callable[[], Artifact]
) -> Artifact:
    digest = _digest(model) if _folder() else None
    if digest is None or (stem := entry_for([digest.outline, options], "-")) is None:
        return build()

    def entry() -> Path | None:
        with contextlib.suppress(OSError):
            return stem.with_name(stem.name + digest.value + ARCHIVE)

    with contextlib.suppress(OSError, Error):  # Absent or damaged: either way it is written anew.
        if any(stem.parent.glob(f"{stem.name}*")) and (found := entry()):
            return _read(found)
    before = times_kept_out()
    # If no entry even has its outline, the model's files are hashed while it compiles.
    with switching_often(), Crew() as crew:
        crew.add(entry)
        artifact = build()
    if times_kept_out() == before and (path := entry()) and digest.still_holds():
        store(path, partial(_write, artifact), sum(x.nbytes for x in artifact.weights))
    return artifact


def _folder() -> Path | None:
    folder = os.environ.get("TILEWRIGHT_CACHE_DIR")
    if folder is None:
        folder = os.path.join(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "tilewright")
    return None if folder.strip().lower() in ("", "off") else Path(os.path.expanduser(folder))


def _limit() -> int:
    text = os.environ.get("TILEWRIGHT_CACHE_LIMIT_MB", "").strip() or str(_DEFAULT_LIMIT_MB)
    if not text.isdecimal():
        raise Error(f"TILEWRIGHT_CACHE_LIMIT_MB is {text!r}; set it to a whole number of megabytes")
    return int(text) << 20


def _digest(model: Model) -> ModelDigest | None:
    try:
        return ModelDigest(model)
    except (OSError, ValueError, RecursionError):
        return None  # Compile without the cache. The frontend reports any fault in the model.


@cache
def _compiler_digest() -> str:
    """Hashes the compiler's source files, since editing them does not change its version number."""
    digest = hashlib.sha256()
    root = str(Path(__file__).parents[1])
    for folder, inner, names in os.walk(root):  # With pathlib, this takes several times as long.
        inner[:] = sorted(name for name in inner if name != "__pycache__")
        for name in sorted(name for name in names if name.endswith(_SOURCE_SUFFIXES)):
            with open(f"{folder}/{name}", "rb", buffering=0) as file:
                digest.update(os.fsencode(f"{folder[len(root) :]}/{name}\0") + file.read() + b"\0")
    for name, distribution in _DEPENDENCIES.items():
        # These folders' names hold the version. Importing the packages would take far longer.
        spec = importlib.util.find_spec(name)
        for package in spec.submodule_search_locations or () if spec else ():
            for record in sorted(Path(package).parent.glob(f"{distribution}-*-info")):
                digest.update(record.name.encode())
    return digest.hexdigest()


def _read(entry: Path) -> Artifact:
    with entry.open("rb") as file:
        artifact = archive.Reader(file, 0, os.fstat(file.fileno()).st_size).artifact()
    with contextlib.suppress(OSError):
        os.utime(entry)  # Eviction goes by this date.
    return artifact


def _write(artifact: Artifact, path: Path) -> None:
    with path.open("wb") as file:
        archive.write(file, artifact)


def _evict(folder: Path, limit: int) -> None:
    """Keep the most recently used entries that fit."""
    entries: list[tuple[float, int, Path]] = []
    for path in folder.iterdir():
        with contextlib.suppress(FileNotFoundError):  # Another process is evicting too.
            status = path.stat()
            if path.name.endswith(_EVICTED):
                entries.append((status.st_mtime, status.st_size, path))
    total = 0
    for _, size, path in sorted(entries, reverse=True):
        total += size
        if total > limit:
            path.unlink(missing_ok=True)
