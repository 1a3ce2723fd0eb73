"""Checks of the file names that users give."""

import os
import re
from pathlib import Path
from typing import Any

from tilewright.errors import Error

_LIBRARY_NAME = re.compile(r"\.(tar|so(\.\d+)*)$", re.IGNORECASE)


def as_path(path: Any) -> Path:
    try:
        name = os.fsdecode(path)
    except TypeError:
        raise Error(f"a file is named by a string or a path, not {type(path).__name__}") from None
    if "\0" in name:
        raise Error(f"{name[:40]!r} is not a file's name: it has a null character")
    return Path(name)


def is_library(path: Path) -> bool:
    """Whether it is named as `export_library`'s files are."""
    return _LIBRARY_NAME.search(path.name) is not None
