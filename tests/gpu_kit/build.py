"""Write a kit for this Python's version: `python -m tests.gpu_kit.build FOLDER`."""

import hashlib
import lzma
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.cuda_sim.folders import cache_folder
from tests.cuda_sim.pycuda_wheel import CONSTRAINTS, PIP, pycuda_wheel
from tests.gpu_kit import small_llvm

# What a host that is set up for PyTorch lacks. It may have onnx, but the tests of ONNX's node suite
# expect the pinned version.
CARRIED = """
    xdsl immutabledict ordered-set onnx llvmlite
    pytools platformdirs siphash24 Mako
    nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-profiler-api nvidia-cuda-runtime
""".split()  # noqa: SIM905


def _if_needed(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
    """Leaves out static libraries, commands, and the tests and docs that come with xdsl."""
    path = Path(member.name)
    is_spare = path.suffix == ".a" or str(path) in ("bin", "benchmarks", "docs", "tests")
    return None if is_spare else member


def packed_packages() -> Path:
    """One archive of installed packages, which xz makes much smaller than their wheels."""
    sources = (Path(file).read_text() for file in (CONSTRAINTS, __file__, small_llvm.__file__))
    recipe = repr([*sources, sysconfig.get_config_var("SOABI")])
    packed = cache_folder() / f"packages-{hashlib.sha256(recipe.encode()).hexdigest()[:12]}.tar.xz"
    if not packed.exists():
        print("Packing the packages once, which takes a few minutes.", file=sys.stderr)
        packed.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=packed.parent) as name:
            site, partial = Path(name) / "site", Path(name) / packed.name
            options = ["--no-deps", "--no-compile", "--constraint", CONSTRAINTS, "--target", site]
            subprocess.run([*PIP, "install", *options, *CARRIED], check=True)
            small_llvm.link(site / "llvmlite/binding/libllvmlite.so", Path(name))
            filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 4}]
            with lzma.open(partial, "w", filters=filters) as file:  # noqa: SIM117
                with tarfile.open(fileobj=file, mode="w") as archive:
                    archive.add(site, ".", filter=_if_needed)
            partial.rename(packed)
    return packed


def build(kit: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        # Tilewright's own wheel gives the commands and entry points. The source tree is what runs.
        options = ["--no-deps", "--wheel-dir", name]
        subprocess.run([*PIP, "wheel", *options, CONSTRAINTS.parent], check=True)
        shutil.copy(pycuda_wheel(), name)
        shutil.copy(packed_packages(), name)
        kit.mkdir(parents=True, exist_ok=True)
        for old in [*kit.glob("*.whl"), *kit.glob("*.tar.xz")]:
            old.unlink()
        sizes = [Path(shutil.copy(wheel, kit)).stat().st_size for wheel in Path(name).iterdir()]
    print(f"{kit} has {sum(sizes) / 1e6:.0f} MB of packages")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
