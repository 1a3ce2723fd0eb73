"""Importing the packages that only some features need."""

import importlib
import shlex
from typing import Any

from tilewright.errors import Error

_NVRTC = (
    "cuda-bindings>=13.0,<14",
    *(f"nvidia-cuda-{part}>=13.0,<14" for part in ("nvrtc", "cccl", "crt", "runtime")),
)
EXTRAS = {
    "check": ("onnxruntime>=1.21",),
    "cuda": (*_NVRTC, "pycuda>=2026.1"),
    "llm": ("huggingface_hub>=0.34", "jinja2>=3.1.6", "tokenizers>=0.21,<1"),
    "nvrtc": _NVRTC,
    "ray": ("ray>=2.40",),
    "rpc": ("grpcio>=1.68",),
    "torch": ("onnxscript>=0.7.2", "torch>=2.13"),
}
"""A copy of pyproject.toml's extras, since a source tree that is not installed has no metadata."""


def missing_extra(extra: str, need: str, reason: object) -> Error:
    """The command names the extra's packages, since Tilewright itself is on no package index."""
    command = shlex.join(["pip", "install", *EXTRAS[extra]])
    return Error(f"{need} ({reason}); install the {extra} extra, with `{command}`")


def import_extra(module: str, extra: str, need: str) -> Any:
    """`need` says what needs which package, as in "checking a model needs ONNX Runtime"."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise missing_extra(extra, need, error) from None
