"""The support code as object files: the CPU's allocator and thread pool, and a GPU's launches.

Its source is the C in `support/` and `gpu/` of `runtime/native/`. `make support-ir` writes the IR.
"""

from functools import cache
from importlib.resources import files

from tilewright.backends.llvm.machine import compile_ir
from tilewright.errors import Error

# What a waiting thread does in each spin. Arm's `yield` does nothing on most cores, so it is `isb`.
_SPIN_HINTS = {"x86_64": "@llvm.x86.sse2.pause()", "aarch64": "@llvm.aarch64.isb(i32 15)"}


@cache
def support_object(triple: str) -> bytes:
    """Defines `tw_reserve`, `tw_release`, `tw_launch` and `tw_pool`, for any CPU of the triple."""
    hint = _SPIN_HINTS.get(triple.partition("-")[0])
    if hint is None or "linux" not in triple:
        raise Error(
            f"there is no thread pool for the target triple '{triple}': "
            "use x86_64-linux-gnu or aarch64-linux-gnu"
        )
    source = _read("support.ll").replace("call void @spin_hint()", f"call void {hint}")
    return _compiled(source, triple)


@cache
def gpu_support_object(triple: str) -> bytes:
    """Defines the functions whose names start with `tw_gpu_`."""
    return _compiled(_read("gpu_support.ll"), triple)


def _read(name: str) -> str:
    return (files("tilewright.backends.llvm") / name).read_text()


def _compiled(source: str, triple: str) -> bytes:
    return compile_ir(f'target triple = "{triple}"\n{source}', triple, kind="support")
