"""Files that are mapped to be read once, such as a model's weights while they are packed.

Each page that was read counts as the process's memory until it is released. Releasing loses
nothing: the page stays in Linux's file cache, and is mapped again if it is read again.
"""

import contextlib
import mmap
from typing import BinaryIO, Self


class MappedFile(mmap.mmap):
    """A read-only mapping of a whole file, which must not be empty."""

    def __new__(cls, file: BinaryIO) -> Self:
        return super().__new__(cls, file.fileno(), 0, access=mmap.ACCESS_READ)  # pyright: ignore


def release_file_pages(*views: object) -> None:
    """Release the pages of any `MappedFile` that these arrays are views of.

    It takes the whole file, since Linux also maps the neighbours of a page that is read.
    """
    for view in views:
        while view is not None and not isinstance(view, MappedFile):
            view = view.obj if isinstance(view, memoryview) else getattr(view, "base", None)  # pyright: ignore
        if view is not None:
            with contextlib.suppress(OSError):  # A process may have locked its memory.
                view.madvise(mmap.MADV_DONTNEED)
