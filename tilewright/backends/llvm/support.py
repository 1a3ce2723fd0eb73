"""The support code, which is the allocator and the thread pool, as an object file.

Its source is the C in `runtime/native/support/`, from which `make support-ir` writes `support.ll`.
"""

from functools import cache
from importlib.resources import files

from tilewright.backends.llvm.machine import Unit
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
    source = (files("tilewright.backends.llvm") / "support.ll").read_text()
    source = source.replace("call void @spin_hint()", f"call void {hint}")
    unit = Unit(f'target triple = "{triple}"\n{source}', triple, optimized=True)
    unit.compile()
    return unit.output()
