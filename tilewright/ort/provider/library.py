"""Builds the provider's library from its C sources, once for each installation."""

import atexit
import os
import shutil
import sys
import tempfile
from functools import cache
from importlib import metadata
from pathlib import Path

from tilewright.compiler import cache as compile_cache
from tilewright.errors import Error
from tilewright.runtime import native
from tilewright.runtime.files.link import find_compiler, run_compiler
from tilewright.runtime.files.tables import c_string, c_strings
from tilewright.runtime.host.features import host_architecture

SOURCES = Path(__file__).with_name("native")

_NO_COMPILER = "or use tilewright.ort.InferenceSession, which needs none"
# With -P, a file in the application's working folder cannot stand in for a module.
_WORKER = (
    *(sys.executable, "-P", "-c"),
    "import sys; sys.path.insert(0, sys.argv.pop(1)); "
    "from tilewright.ort.provider.worker import main; main()",
    str(Path(__file__).parents[3]),
)


def provider_library() -> Path:
    """The file to give to `onnxruntime.register_execution_provider_library`.

    It is built on first use, which needs a C compiler. It compiles models with this Python.
    """
    entry = compile_cache.entry_for({"worker": _WORKER}, compile_cache.PROVIDER)
    if entry and (entry.exists() or compile_cache.store(entry, _build)):
        return entry.absolute()
    return _temporary_library()


@cache
def _temporary_library() -> Path:
    folder, owner = Path(tempfile.mkdtemp(prefix="tilewright-")), os.getpid()
    # A forked child must not remove its parent's library.
    atexit.register(lambda: os.getpid() == owner and shutil.rmtree(folder, ignore_errors=True))
    _build(library := folder / "provider.so")
    return library


def _build(output: Path) -> None:
    from tilewright.frontend.building.node import OPERATORS

    operators = sorted(OPERATORS, key=str.encode)
    settings = output.with_name("settings.c")
    settings.write_text(f"""#include "provider.h"
const char tilewright_version[] = {c_string(metadata.version("tilewright"))};
const char *const *const worker_command = {c_strings(_WORKER)};
const char *const *const operators = {c_strings(operators)};
const size_t num_operators = {len(operators)};
""")
    flags = [
        "-std=gnu11",
        "-O2",
        "-fPIC",
        "-shared",
        "-fvisibility=hidden",
        "-Wl,-z,defs,-z,nodelete",
    ]
    sources = [settings.name, *map(str, sorted(SOURCES.glob("*.c"))), *native.compiler_flags()]
    try:
        compiler = find_compiler(host_architecture(), None, _NO_COMPILER)
        run_compiler(compiler, [*flags, f"-I{SOURCES}", f"-I{native.SOURCES}", *sources], output)
    except Error as error:
        raise Error(f"cannot build the provider for ONNX Runtime: {error}") from None
