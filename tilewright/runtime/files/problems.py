"""Why a file cannot be read. `load_module` puts the file's name before these messages."""

from tilewright.errors import Error
from tilewright.runtime.program.artifact import Artifact

VERSION = 3
"""The latest version of the file formats, and of the native interface that their code expects."""


class Damaged(Error):
    def __init__(self, reason: str) -> None:
        super().__init__(f"{reason}; copy or export it again")


def check_version(version: object) -> None:
    if type(version) is not int or version < 1:
        raise Damaged("it has no valid format version")
    if version > VERSION:
        raise Error(
            f"it has format version {version}, but this Tilewright reads only up to {VERSION}; "
            "upgrade Tilewright, or compile the model again with this one"
        )


def version_of(artifact: Artifact) -> int:
    """The lowest version that can hold it, so that programs built earlier still open its file."""
    has_states = any(function.states for function in artifact.program.functions)
    least = 3 if has_states else 2 if artifact.host or artifact.levels else 1
    return max(artifact.machine.interface, least)
