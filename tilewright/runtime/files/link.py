"""Link an artifact and the C interface into one shared library, with the system's C compiler."""

import os
import shlex
import shutil
import struct
import subprocess
from pathlib import Path

from tilewright.errors import Error
from tilewright.runtime import capi
from tilewright.runtime.artifact import Artifact
from tilewright.runtime.capi.tables import tables_source
from tilewright.runtime.features import architecture, host_architecture
from tilewright.runtime.files import archive
from tilewright.runtime.files.library import seal

_SECTION = ".tilewright"

_ARCHIVE_SOURCE = f"""
    .section {_SECTION}, "a"
    .globl twi_archive
    .hidden twi_archive
twi_archive:
    .incbin "model.tar"
    .section .note.GNU-stack, "", %progbits
"""

# Code reaches its data by 32-bit offsets. With the weights after everything else, and known only
# by a 64-bit pointer, their size does not matter.
_LAYOUT = f"""
SECTIONS {{
  {_SECTION} ALIGN(CONSTANT(MAXPAGESIZE)) + CONSTANT(MAXPAGESIZE) : {{ KEEP(*({_SECTION})) }}
}} INSERT AFTER .bss;
"""

_FLAGS = (
    *("-std=gnu11", "-O2", "-fPIC", "-shared"),
    "-s",  # Already stripped, so that nobody needs to alter the file by stripping it.
    "-Wl,-Bsymbolic",  # Two models in one process define the same names.
    "-Wl,-z,defs,-z,noexecstack,--as-needed",
    "-Wl,-T,layout.ld",
)


def link(artifact: Artifact, output: Path, cc: str | None) -> None:
    """Write the library. Its folder must be a scratch one, since the parts are left there."""
    compiler = _find_compiler(artifact.machine.triple, cc)
    folder = output.parent
    with (folder / "model.tar").open("wb") as file:
        weights = archive.write(file, artifact)
    parts = {
        "code.o": artifact.code,
        "support.o": artifact.support,
        "tables.c": tables_source(artifact, weights).encode(),
        "archive.s": _ARCHIVE_SOURCE.encode(),
    }
    for name, data in {**parts, "layout.ld": _LAYOUT.encode()}.items():
        (folder / name).write_bytes(data)
    command = [*compiler, *_FLAGS, f"-I{capi.SOURCES}", *parts, *capi.compiler_flags(), "-lm"]
    result = subprocess.run(
        [*command, "-o", output.name],
        cwd=folder,
        # The assembler's output is as large as the weights, and /tmp may be small.
        env={**os.environ, "TMPDIR": str(folder)},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
    )
    if result.returncode != 0:
        raise Error(
            f"{shlex.join(compiler)} could not link it; name another C compiler with cc=, or "
            f"export a .tar, which needs none. It said:\n{result.stderr.strip()[-2000:]}"
        )
    seal(output, *_find_section(output))


def _find_compiler(triple: str, cc: str | None) -> list[str]:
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
        program, *flags = shlex.split(candidate)
        if found := shutil.which(program):
            return [os.path.abspath(found), *flags]
    raise Error(
        f"a .so needs a C compiler for {wanted}, and there is no {' or '.join(candidates)}; "
        "install one, name one with cc=, or export a .tar, which needs none"
    )


def _find_section(library: Path) -> tuple[int, int]:
    """The archive's offset and size in a 64-bit ELF file."""
    with library.open("rb") as file:
        table, entry_size, count, names_index = struct.unpack("<40xQ10xHHH", file.read(64))
        file.seek(table)
        sections = [struct.unpack_from("<I20xQQ", file.read(entry_size)) for _ in range(count)]
        _, names_offset, names_size = sections[names_index]
        file.seek(names_offset)
        names = file.read(names_size)
    wanted = _SECTION.encode() + b"\0"
    return next((offset, size) for name, offset, size in sections if names.startswith(wanted, name))
