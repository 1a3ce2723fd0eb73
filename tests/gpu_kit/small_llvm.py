"""Links llvmlite's library again, with only the architectures that Tilewright compiles for.

The one in its wheel has all of LLVM's, and would be most of a kit. This one is a third of the size.
"""

import platform
import re
import subprocess
from pathlib import Path

from tests.cuda_sim.pycuda_wheel import unpacked_source

# The static libraries of the LLVM that llvmlite supports, and of the C++ library that they need.
_PACKAGES = "llvmdev=22.1.2", f"libstdcxx-devel_linux-{platform.machine().removeprefix('x86_')}"
_OTHER_TARGET = re.compile(r"^LLVM_\w+\((?!X86\)|AArch64\)).*", re.MULTILINE)
_COMPILING = "-std=c++17 -w -fPIC -fvisibility=hidden -DLLVMLITE_LLVM_ASSERTIONS_STATE=0"
# Without --no-relax, GNU ld 2.40 turns a `push` in these libraries into a `call`.
_LINKING = "-shared -s -Wl,--no-relax,--gc-sections,--exclude-libs,ALL,--no-undefined,-Bsymbolic"


def link(output: Path, work: Path) -> None:
    llvm, source = work / "llvm", unpacked_source("llvmlite", work)
    create = ["micromamba", "create", "--quiet", "--yes", "--no-deps", "--channel", "conda-forge"]
    subprocess.run([*create, "--prefix", llvm, *_PACKAGES], check=True)
    # These lists say which targets a program initializes, and so which ones the linker keeps.
    # They are shadowed and not edited, since they are hard links into micromamba's cache.
    (lists := work / "include/llvm/Config").mkdir(parents=True)
    for file in llvm.glob("include/llvm/Config/*.def"):
        (lists / file.name).write_text(_OTHER_TARGET.sub("", file.read_text()))
    archives = [*sorted(llvm.glob("lib/libLLVM*.a")), *llvm.glob("lib/gcc/*/*/libstdc++.a")]
    subprocess.run(
        [
            *["g++", *_COMPILING.split(), "-I", work / "include", "-I", llvm / "include"],
            *[*sorted(source.glob("ffi/*.cpp")), *_LINKING.split(), "-o", output],
            *["-Wl,--start-group", *archives, "-Wl,--end-group", "-l:libz.so.1", "-l:libzstd.so.1"],
        ],
        check=True,
    )
