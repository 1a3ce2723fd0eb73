"""The runtime's C sources. The files here implement `include/tilewright.h`, and are compiled into
each exported library. Two folders ship as LLVM IR: `support/`, which has the allocator and the
thread pool, and `gpu/`, which launches kernels through NVIDIA's driver."""

import re
from pathlib import Path

SOURCES = Path(__file__).parent


def compiler_flags(with_sources: bool = True) -> list[str]:
    """The arguments that build the C interface into a program or a library."""
    include = SOURCES.parent.parent / "include"
    sources = sorted(SOURCES.glob("*.c")) if with_sources else ()
    return [f"-I{include}", *map(str, sources), "-pthread", "-ldl"]


def read_header(name: str) -> str:
    """The text, without comments, of a header whose definitions Python shares with C."""
    return re.sub(r"/\*.*?\*/", "", (SOURCES / name).read_text(), flags=re.DOTALL)
