"""Where the simulator finds NVIDIA's headers, and keeps what it builds."""

import importlib.metadata
import os
from pathlib import Path

HERE = Path(__file__).resolve().parent


def cache_folder() -> Path:
    """Outside the checkout, so that a fresh clone or virtual environment builds nothing again."""
    if chosen := os.environ.get("CUDA_SIM_CACHE"):
        return Path(chosen).resolve()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "tilewright-cuda-sim"


def toolkit_folder() -> Path:
    """The root that NVIDIA's wheels share, with `include` and `lib` in it."""
    wheel = importlib.metadata.distribution("nvidia-cuda-runtime")
    return Path(str(wheel.locate_file("nvidia/cu13")))
