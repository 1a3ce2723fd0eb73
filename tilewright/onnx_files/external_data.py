"""Which files a model may name as its external data, or a checkpoint's index as its shards.

A stranger's model must read no others.
"""

import os
from pathlib import Path

# Hugging Face's cache has this file if its repositories share their large files.
_SHARED_STORE = Path("blobs", ".huggingface-shared-blobs")


class OutsideError(PermissionError):
    """A location that the model may not read."""


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises RuntimeError for a loop of links.


def _allowed_folders(model: Path) -> set[Path]:
    """ONNX Runtime's two: the model's folder, and that of the file to which the model is a link.

    A shared store spreads a model's files over several folders, so a model in one may use them all.
    """
    folders = {_real(model.parent), _real(model).parent}
    for repository in {above for folder in folders for above in (folder, *folder.parents)}:
        if os.path.exists(repository.parent / _SHARED_STORE):
            folders |= {repository / "blobs", repository.parent / "blobs"}
    return folders


def data_file(model: Path, location: str) -> Path:
    """The file at a location, with links followed."""
    path = _real(model.parent / location)
    if os.path.isabs(location):
        problem = "is an absolute path, which counts as"
    elif _allowed_folders(model).isdisjoint(path.parents):
        problem = f"leads to {str(path)!r},"
    else:
        return path
    raise OutsideError(
        f"the location {location!r} {problem} outside the model's folder; "
        "put the file itself beside the model, under a relative name"
    )
