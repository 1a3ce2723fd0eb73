"""What a run asks of the simulated driver, and where Python runs in between."""

import ctypes
import gc
import re
import sys
from collections.abc import Callable


def take_calls() -> list[str]:
    """The driver's functions that were called since the last time, without their versions."""
    take = ctypes.CDLL("libcuda.so.1").cuda_sim_take_calls
    take.restype = ctypes.c_char_p
    return re.sub(r"_v\d", "", take().decode()).split()


def calls_between_python(run: Callable[[], object]) -> list[list[str]]:
    """The driver calls of `run`, cut wherever a Python function starts, ends or calls a builtin."""
    pieces: list[list[str]] = []

    def cut(*_: object) -> None:
        if calls := take_calls():
            pieces.append([name for name in calls if name != "cuCtxGetCurrent"])

    gc.collect()
    take_calls()
    sys.setprofile(cut)
    try:
        run()
    finally:
        sys.setprofile(None)
    return [piece for piece in pieces if piece]
