"""Write a kit for this Python's version: `python -m tests.gpu_kit.build FOLDER`."""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.cuda_sim.pycuda_wheel import CONSTRAINTS, PIP, pycuda_wheel

# What a host that is set up for PyTorch lacks. It may have onnx, but the tests of ONNX's node suite
# expect the pinned version. llvmlite alone would be twice the size of a kit.
CARRIED = """
    xdsl immutabledict ordered-set onnx
    pytools platformdirs siphash24 Mako
    nvidia-cuda-cccl nvidia-cuda-crt nvidia-cuda-profiler-api nvidia-cuda-runtime
""".split()  # noqa: SIM905


def build(kit: Path) -> None:
    with tempfile.TemporaryDirectory() as name:
        # Tilewright's own wheel gives the commands and entry points. The source tree is what runs.
        packages = ["--constraint", CONSTRAINTS, *CARRIED, CONSTRAINTS.parent]
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", name, *packages], check=True)
        shutil.copy(pycuda_wheel(), name)
        kit.mkdir(parents=True, exist_ok=True)
        for old in kit.glob("*.whl"):
            old.unlink()
        sizes = [Path(shutil.copy(wheel, kit)).stat().st_size for wheel in Path(name).iterdir()]
    print(f"{kit} has {len(sizes)} wheels, of {sum(sizes) / 1e6:.0f} MB in all")


if __name__ == "__main__":
    build(Path(sys.argv[1]))
