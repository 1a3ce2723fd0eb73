"""Why a file cannot be read. `load_module` puts the file's name before these messages."""

from tilewright.errors import Error

VERSION = 1
"""The version of the file formats, and of the native interface that their code expects."""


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
