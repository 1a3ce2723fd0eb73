"""The C implementation of `include/tilewright.h`, which the system's compiler builds on export."""

from pathlib import Path

SOURCES = Path(__file__).parent


def compiler_flags() -> list[str]:
    """The arguments that build the C interface into a program or a library."""
    include = SOURCES.parent.parent / "include"
    return [f"-I{include}", *map(str, sorted(SOURCES.glob("*.c"))), "-pthread", "-ldl"]
