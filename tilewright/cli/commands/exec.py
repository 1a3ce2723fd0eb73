"""`tilewright exec`"""

import os
import signal
from typing import Annotated

import typer

from tilewright.errors import Error


def command(
    program: Annotated[
        list[str],
        typer.Argument(help="The program and its arguments, after --.", show_default=False),
    ],
) -> None:
    """Run a Python program so that its ONNX Runtime sessions use Tilewright."""
    from tilewright.ort.provider.installing import installing_environment

    environment = installing_environment()
    for number in (
        signal.SIGPIPE,
        signal.SIGXFSZ,
    ):  # Python ignores them, which would be inherited.
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(program[0], program, environment)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise Error(
            f"cannot run {program[0]!r}: {reason}; write it as `tilewright exec -- python app.py`"
        ) from None
