"""Builds the stand-in `libcuda.so.1`, in a folder that also holds all it needs at run time."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda_sim.folders import HERE, cache_folder, toolkit_folder

SCRIPTS = {
    "build_kernels.py": "build_kernels.py",
    "translate.py": "translate.py",
    "record_sources.py": "sitecustomize.py",
}

GENERATED = """
#include <stdio.h>
#include <string.h>
#define UNSUPPORTED(name) __attribute__((weak)) int name(void) {{ return unsupported(#name); }}
static int unsupported(const char* name) {{
  fprintf(stderr, "cuda-sim: %s is not simulated\\n", name);
  return 801;
}}
static int describe(int code, const char** text, int in_words) {{
  switch (code) {{
{errors}
  }}
  *text = 0;
  return 1;
}}
int cuGetErrorName(int code, const char** text) {{ return describe(code, text, 0); }}
int cuGetErrorString(int code, const char** text) {{ return describe(code, text, 1); }}
{functions}
static const struct {{ const char* name; void* function; }} BY_NAME[] = {{
{by_name}
}};
int cuGetProcAddress_v2(const char* name, void** function, int version, long flags, int* missing) {{
  *function = 0;
  for (size_t i = 0; i < sizeof BY_NAME / sizeof *BY_NAME; i++)
    if (strcmp(BY_NAME[i].name, name) == 0) *function = BY_NAME[i].function;
  if (missing) *missing = !*function;
  return 0;
}}
"""


def rest_of_the_api(include: Path) -> str:
    """C for the errors' names, and a refusal for each function that the driver leaves out.

    pycuda does not load unless every function that it mentions exists. cuda-bindings asks
    cuGetProcAddress for each by its plain name, and gets the version that `cuda.h` means by that.
    """
    command = ["gcc", "-E", "-P", "-I", include, include / "cudaProfiler.h"]
    header = subprocess.check_output(command, text=True)
    functions = set(re.findall(r"\bCUresult\s+(cu\w+)\s*\(", header))
    functions.remove("cuGetProcAddress_v2")
    macros = subprocess.check_output([*command, "-dM"], text=True)
    versioned = re.findall(r"#define (cu\w+) (?:\w+\()?(cu\w+)", macros)
    by_name = {name: name for name in functions} | {k: v for k, v in versioned if v in functions}
    functions -= {"cuGetErrorName", "cuGetErrorString"}
    errors = [
        f'case {code}: *text = in_words ? "{words.replace("_", " ").lower()}" : "{name}"; return 0;'
        for name, words, code in re.findall(r"\b(CUDA_(?:ERROR_|(?=SUCC))(\w+))\s*= (\d+)", header)
    ]
    return GENERATED.format(
        errors="\n".join(errors),
        functions="\n".join(f"UNSUPPORTED({name})" for name in sorted(functions)),
        by_name="\n".join(f'{{"{name}", {symbol}}},' for name, symbol in sorted(by_name.items())),
    )


def compile_driver(folder: Path, python: str) -> None:
    include = toolkit_folder() / "include"
    (folder / "rest.c").write_text(rest_of_the_api(include))
    # One translation unit, since most of the time goes to the standard library's headers.
    sources = sorted((HERE / "driver").glob("*.cpp"))
    (folder / "driver.cpp").write_text("".join(f'#include "{path}"\n' for path in sources))
    subprocess.run(["gcc", "-fPIC", "-c", "rest.c"], cwd=folder, check=True)
    flags = ["-std=c++17", "-O1", "-Wall", "-Wno-deprecated-declarations", "-fPIC", "-shared"]
    # Fibers switch stacks, which shadow stacks and the checked longjmp both take for an attack.
    flags += ["-fcf-protection=none", "-U_FORTIFY_SOURCE", "-fno-semantic-interposition"]
    flags += ["-isystem", str(include), f'-DSIM_PYTHON="{python}"', "-Wl,-soname,libcuda.so.1"]
    link = ["rest.o", "-pthread", "-ldl", "-o", "libcuda.so.1"]
    subprocess.run(["g++", *flags, "driver.cpp", *link], cwd=folder, check=True)
    shutil.copytree(HERE / "include", folder / "include")
    for script, name in SCRIPTS.items():
        shutil.copy(HERE / script, folder / name)


def driver_folder() -> Path:
    """Builds the driver if these sources have not been built before."""
    python = os.path.realpath(sys.executable)
    inputs = [*HERE.glob("driver/*"), *HERE.glob("include/*"), *map(HERE.joinpath, SCRIPTS)]
    contents = [path.read_bytes() for path in sorted([*inputs, Path(__file__)])]
    digest = hashlib.sha256(b"".join([python.encode(), *contents])).hexdigest()
    folder = cache_folder() / f"driver-{digest[:16]}"
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with (folder.parent / "lock").open("w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not folder.exists():
                with tempfile.TemporaryDirectory(dir=folder.parent) as name:
                    work = Path(name) / "driver"
                    work.mkdir()
                    compile_driver(work, python)
                    work.rename(folder)
    return folder
