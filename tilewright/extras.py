"""Importing the packages that only some features need."""

import importlib
from typing import Any

from tilewright.errors import Error


def missing_extra(extra: str, need: str, reason: object) -> Error:
    """pip finds Tilewright installed already, wherever it came from, and adds only the extra."""
    return Error(
        f"{need} ({reason}); install the {extra} extra, with `pip install 'tilewright[{extra}]'`"
    )


def import_extra(module: str, extra: str, need: str) -> Any:
    """`need` says what needs which package, as in "checking a model needs ONNX Runtime"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, need, error) from None
