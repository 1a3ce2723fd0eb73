"""The ways to give the provider to a program that does not ask for it."""

import os
from pathlib import Path
from typing import Any

from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.ort.provider import patch
from tilewright.ort.provider.library import provider_library
from tilewright.ort.provider.settings import parse_settings


def import_onnxruntime() -> Any:
    onnxruntime = import_extra("onnxruntime", "check", "the provider needs ONNX Runtime")
    try:
        patch.check_version(onnxruntime)
    except ImportError as error:
        raise Error(str(error)) from None
    return onnxruntime


def install(**options: object) -> None:
    """Make every later `onnxruntime.InferenceSession` put the provider first, with `options`."""
    texts = {name: str(value) for name, value in options.items()}
    parse_settings(texts)
    patch.put_first(import_onnxruntime(), str(provider_library()), texts)


def installing_environment() -> dict[str, str]:
    """This process's environment, and what makes any Python in it call `install`."""
    folders = (str(Path(__file__).with_name("startup")), os.environ.get("PYTHONPATH"))
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, folders)),
        "TILEWRIGHT_PROVIDER_LIBRARY": str(provider_library()),
    }
