"""Install pycuda with no CUDA toolkit or driver: `python -m tests.cuda_sim.pycuda_wheel`.

pycuda comes only as source. It is built unmodified against the headers in NVIDIA's wheels, and the
result loads whichever `libcuda.so.1` it finds, real or simulated.
"""

import os
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from tests.cuda_sim.folders import HERE, cache_folder, toolkit_folder

CONSTRAINTS = HERE.parents[1] / "constraints.txt"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
_ALONE = ["--no-deps", "--no-build-isolation"]


def pinned(package: str) -> str:
    return re.findall(rf"^{package}==(\S+)$", CONSTRAINTS.read_text(), re.MULTILINE)[0]


def unpacked_source(package: str, work: Path) -> Path:
    wanted = ["--no-binary", package, f"{package}=={pinned(package)}"]
    subprocess.run([*PIP, "download", *_ALONE, "--dest", work, *wanted], check=True)
    with tarfile.open(next(work.glob(f"{package}-*.tar.gz"))) as archive:
        # Debian 12's Python predates the filters, and later ones warn without one.
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(work)
    return next(work.glob(f"{package}-*/"))


def build_wheel(destination: Path) -> None:
    print("Building pycuda once, which takes a minute or two.", file=sys.stderr)
    destination.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=destination.parent) as name:
        work = Path(name)
        source = unpacked_source("pycuda", work)

        # The linker only has to record the driver's name, so an empty library will do.
        empty = ["-shared", "-x", "c++", os.devnull, "-Wl,-soname,libcuda.so.1"]
        subprocess.run(["g++", *empty, "-o", work / "libcuda.so"], check=True)
        settings = {
            "CUDA_ROOT": str(toolkit_folder()),
            "CUDADRV_LIB_DIR": [str(work)],
            "CUDA_ENABLE_CURAND": False,
            "CXXFLAGS": ["-O1", "-g0", "-w"],
        }
        (source / "siteconf.py").write_text("".join(f"{k} = {v!r}\n" for k, v in settings.items()))
        subprocess.run(
            [*PIP, "wheel", *_ALONE, "--wheel-dir", work / "wheel", source],
            env={**os.environ, "LDFLAGS": "-Wl,--no-as-needed"},
            check=True,
        )
        (work / "wheel").rename(destination)


def pycuda_wheel() -> Path:
    """For this Python. It is built if it is not in the cache."""
    versions = [pinned("pycuda"), pinned("nvidia-cuda-runtime"), sysconfig.get_config_var("SOABI")]
    folder = cache_folder() / "-".join(["pycuda", *versions])
    if not folder.exists():
        build_wheel(folder)
    return next(folder.glob("*.whl"))


if __name__ == "__main__":
    subprocess.run([*PIP, "install", "--constraint", CONSTRAINTS, pycuda_wheel()], check=True)
