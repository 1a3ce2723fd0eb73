"""Write an artifact to a `.so` or a `.tar`."""

from dataclasses import replace
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime.files import archive
from tilewright.runtime.files.atomic import replacing
from tilewright.runtime.files.link import link
from tilewright.runtime.files.paths import is_library
from tilewright.runtime.program.artifact import Artifact


def export(artifact: Artifact, path: Path, cc: str | None) -> None:
    if not is_library(path):
        raise Error(f"cannot export to {path}: the name must end in .so or .tar")
    try:
        artifact = replace(artifact, weights=tuple(artifact.weights))  # Reads any in a file.
        with replacing(path) as staged:
            if path.name.lower().endswith(".tar"):
                with staged.open("wb") as file:
                    archive.write(file, artifact)
            else:
                link(artifact, staged, cc)
    except OSError as error:
        raise Error(
            f"cannot export to {path}: {error.strerror}; choose a file in a folder that exists, "
            "is writable and has room"
        ) from None
    except Error as error:
        raise Error(f"cannot export to {path}: {error}") from None
