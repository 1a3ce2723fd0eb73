"""Write an artifact to a `.so` or a `.tar`."""

import re
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.files import archive
from tilewright.runtime.files.atomic import replacing
from tilewright.runtime.files.link import link

_LIBRARY_NAME = re.compile(r"\.so(\.\d+)*$", re.IGNORECASE)


def export(artifact: Artifact, path: Path, cc: str | None) -> None:
    is_library = _LIBRARY_NAME.search(path.name)
    if not is_library and path.suffix.lower() != ".tar":
        raise Error(f"cannot export to {path}: the name must end in .so or .tar")
    try:
        with replacing(path) as staged:
            if is_library:
                link(artifact, staged, cc)
            else:
                with staged.open("wb") as file:
                    archive.write(file, artifact)
    except OSError as error:
        raise Error(
            f"cannot export to {path}: {error.strerror}; choose a file in a folder that exists, "
            "is writable and has room"
        ) from None
    except Error as error:
        raise Error(f"cannot export to {path}: {error}") from None
