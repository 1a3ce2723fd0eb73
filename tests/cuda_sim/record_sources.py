"""Records the source of all that NVRTC compiles, under the digest of each of its outputs.

A copy lies beside the stand-in driver as `sitecustomize.py`, so that every Python process of a
simulated run records. It must stay cheap to import, and use only the standard library.
"""

import hashlib
import json
import os
import sys
from collections.abc import Iterable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from typing import Any

NVRTC = "cuda.bindings.nvrtc"


def record(nvrtc: Any, program: Any, source: str, options: list[str], folder: Path) -> None:
    outputs: dict[str, bytes] = {}
    for kind in ("PTX", "CUBIN"):
        _, size = getattr(nvrtc, f"nvrtcGet{kind}Size")(program)
        image = bytearray(size or 0)
        if image:
            getattr(nvrtc, f"nvrtcGet{kind}")(program, image)
            outputs[kind] = bytes(image).rstrip(b"\0")
    store(outputs.values(), source, options, outputs.get("PTX", b""), folder)


def store(
    images: Iterable[bytes], source: str, options: list[str], ptx: bytes, folder: Path
) -> None:
    text = json.dumps({"source": source, "options": options, "ptx": ptx.decode()})
    folder.mkdir(parents=True, exist_ok=True)
    for image in images:
        path = folder / hashlib.sha256(image.rstrip(b"\0")).hexdigest()
        partial = path.with_suffix(f".{os.urandom(8).hex()}")
        partial.write_text(text)
        partial.replace(path)


def wrap(nvrtc: Any, folder: Path) -> None:
    create, compile_program = nvrtc.nvrtcCreateProgram, nvrtc.nvrtcCompileProgram
    sources: dict[int, str] = {}

    def create_and_remember(source: bytes, *rest: Any) -> Any:
        status, program = create(source, *rest)
        if status == 0:
            sources[int(program)] = bytes(source).rstrip(b"\0").decode()
        return status, program

    def compile_and_record(program: Any, count: int, options: Sequence[bytes]) -> Any:
        result = compile_program(program, count, options)
        source = sources.pop(int(program), None)
        if result[0] == 0 and source is not None:
            record(nvrtc, program, source, [option.decode() for option in options or ()], folder)
        return result

    nvrtc.nvrtcCreateProgram = create_and_remember
    nvrtc.nvrtcCompileProgram = compile_and_record


class WrapOnImport:
    """An import hook, since most processes never load NVRTC."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == NVRTC else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_and_wrap(module: Any) -> None:
                execute(module)
                wrap(module, self.folder)

            loader.exec_module = execute_and_wrap
        return spec


def start_recording(driver_folder: Path) -> None:
    folder = driver_folder.parent / "sources"
    if NVRTC in sys.modules:
        wrap(sys.modules[NVRTC], folder)
    else:
        sys.meta_path.insert(0, WrapOnImport(folder))


if __name__ == "sitecustomize":
    start_recording(Path(__file__).parent)
