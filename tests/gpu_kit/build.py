"""Write a kit for this Python's version: `python -m tests.gpu_kit.build FOLDER`."""

import lzma
import platform
import shutil
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from tests.cuda_sim.folders import cache_folder
from tests.cuda_sim.pycuda_wheel import CONSTRAINTS, PIP, pinned, pycuda_wheel

# What a host that is set up for PyTorch lacks. It may have onnx, but the tests of ONNX's node suite
# expect the pinned version.
CARRIED = """
    xdsl immutabledict ordered-set onnx
    pytools platformdirs siphash24 Mako
    nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-profiler-api nvidia-cuda-runtime
""".split()  # noqa: SIM905


def packed_llvmlite() -> Path:
    """Its wheel takes 60 MB. Stripped and packed with xz, it takes two thirds of that."""
    packed = cache_folder() / f"llvmlite-{pinned('llvmlite')}-{platform.machine()}.tar.xz"
    if not packed.exists():
        print("Packing llvmlite once, which takes a minute.", file=sys.stderr)
        packed.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=packed.parent) as name:
            site, partial = Path(name) / "site", Path(name) / packed.name
            options = ["--no-deps", "--no-compile", "--constraint", CONSTRAINTS, "--target", site]
            subprocess.run([*PIP, "install", *options, "llvmlite"], check=True)
            subprocess.run(["strip", *site.glob("llvmlite/binding/*.so")], check=True)
            filters = [{"id": lzma.FILTER_X86}, {"id": lzma.FILTER_LZMA2, "preset": 1}]
            filters[1]["dict_size"] = 64 << 20
            with lzma.open(partial, "w", filters=filters) as file:  # noqa: SIM117
                with tarfile.open(fileobj=file, mode="w") as archive:
                    archive.add(site, ".")
            partial.rename(packed)
    return packed


def build(kit: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        # Tilewright's own wheel gives the commands and entry points. The source tree is what runs.
        packages = ["--constraint", CONSTRAINTS, *CARRIED, CONSTRAINTS.parent]
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", name, *packages], check=True)
        shutil.copy(pycuda_wheel(), name)
        shutil.copy(packed_llvmlite(), name)
        kit.mkdir(parents=True, exist_ok=True)
        for old in [*kit.glob("*.whl"), *kit.glob("*.tar.xz")]:
            old.unlink()
        sizes = [Path(shutil.copy(wheel, kit)).stat().st_size for wheel in Path(name).iterdir()]
    print(f"{kit} has {len(sizes)} packages, of {sum(sizes) / 1e6:.0f} MB in all")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
