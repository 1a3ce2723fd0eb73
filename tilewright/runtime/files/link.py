"""Link an artifact and the C interface into one shared library, with the system's C compiler."""

import os
import shlex
import shutil
import subprocess
from collections.abc import Sequence
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime import native
from tilewright.runtime.files import archive, elf
from tilewright.runtime.files.library import seal
from tilewright.runtime.files.problems import version_of
from tilewright.runtime.files.tables import tables_source
from tilewright.runtime.host.features import architecture, host_architecture
from tilewright.runtime.program.artifact import Artifact

# The archive has the program and its weights. The linker gets one byte in its place, so that it
# never holds the weights in memory, and elf.py then puts the real archive in.
_PLACEHOLDER = """
    .section .tilewright, "a"
    .globl twi_archive
    .hidden twi_archive
twi_archive:
    .byte 0
    .section .note.GNU-stack, "", %progbits
"""

# A second copy of a GPU's kernels, where the C API finds them, and the seal covers them.
_KERNELS = """
    .section .rodata
    .globl twi_cubin, twi_ptx
    .hidden twi_cubin, twi_ptx
    .balign 64
twi_cubin:
    .incbin "cubin"
twi_ptx:
    .incbin "ptx"
    .byte 0
    .section .note.GNU-stack, "", %progbits
"""

# The placeholder gets the last segment to itself, so it can grow without moving anything. Code
# reaches the archive only through a 64-bit pointer, so it may have any size.
_LAYOUT = """
SECTIONS {
  .tilewright ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : { KEEP(*(.tilewright)) }
} INSERT AFTER .bss;
"""

_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-shared"),
    "-s",  # Strip now, since stripping later would remove the checksum at the file's end.
    "-Wl,-Bsymbolic",  # Each library must use its own symbols: all models have the same names.
    "-Wl,-z,defs,-z,noexecstack,--as-needed",
    "-Wl,-T,layout.ld",
)


_NO_COMPILER = "name one with cc=, or export a .tar, which needs none"


def link(artifact: Artifact, output: Path, cc: str | None, with_interface: bool = True) -> None:
    """Writes the library. Its folder must be temporary, since the linker's inputs stay there.

    Without the C interface, which takes most of the time, it needs a program that has its own.
    """
    compiler = find_compiler(artifact.machine.triple, cc, _NO_COMPILER)
    folder = output.parent
    parts = {"placeholder.s": _PLACEHOLDER.encode()}
    interface: list[str] = []
    if artifact.host or not artifact.machine.gpu:  # Version 1 for CUDA only carries the archive.
        with open(os.devnull, "wb") as nowhere:  # The tables need the weights' place and checksum.
            weights = archive.write(nowhere, artifact)
        programs = artifact.levels.parts() if artifact.levels else [artifact]
        code = {f"code{n}.o": x.code for n, x in enumerate(programs)}
        code["support.o"] = artifact.support
        if artifact.host:
            (folder / "cubin").write_bytes(artifact.code)
            (folder / "ptx").write_bytes(artifact.support)
            code = {"host.o": artifact.host, "kernels.s": _KERNELS.encode()}
        parts = code | {"tables.c": tables_source(artifact, weights).encode()} | parts
        interface = [f"-I{native.SOURCES}", *native.compiler_flags(with_interface), "-lm"]
    for name, data in {**parts, "layout.ld": _LAYOUT.encode()}.items():
        (folder / name).write_bytes(data)
    try:
        run_compiler(compiler, [*_FLAGS, *parts, *interface], output)
    except Error as error:
        raise Error(
            f"{shlex.join(compiler)} could not link it; name another C compiler with cc=, or "
            f"export a .tar, which needs none. It said:\n{error}"
        ) from None
    with output.open("r+b") as file:
        place = elf.replace_last_segment(file, lambda: archive.write(file, artifact))
        seal(file, *place, version_of(artifact))


def run_compiler(compiler: Sequence[str], arguments: Sequence[str], output: Path) -> None:
    """Runs it in the output's folder. An error has the end of what it said."""
    result = subprocess.run(
        [*compiler, *arguments, "-o", output.name],
        cwd=output.parent,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        raise Error(result.stderr.strip()[-2000:])


def find_compiler(triple: str, cc: str | None, remedy: str) -> list[str]:
    wanted = architecture(triple)
    if cc:
        candidates = [cc]
    elif wanted != host_architecture():
        candidates = list(dict.fromkeys([f"{triple}-gcc", f"{wanted}-linux-gnu-gcc"]))
    elif chosen := os.environ.get("CC", "").strip():
        candidates = [chosen]
    else:
        candidates = ["cc", "gcc", "clang"]
    for candidate in candidates:
        try:
            program, *flags = shlex.split(candidate)
        except ValueError:
            raise Error(
                f"the C compiler {candidate!r} is blank or has an open quote; correct cc= or $CC"
            ) from None
        if found := shutil.which(program):
            return [os.path.abspath(found), *flags]
    raise Error(
        f"a .so needs a C compiler for {wanted}, and there is no {' or '.join(candidates)}; "
        f"install one, {remedy}"
    )
