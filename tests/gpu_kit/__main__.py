"""Run one step on a GPU host, with the wheels that `make gpu-kit` wrote.

steps:
  tests [OPTION...]            the CUDA tests; the options are pytest's
  bench MODEL... [OPTION...]   make the models, and time them beside PyTorch
  run COMMAND...               any command, with the kit's packages
"""

import argparse
import contextlib
import hashlib
import os
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from itertools import takewhile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TIMED_OUT = 124
GRACE_SECONDS = 20
"""For an interrupted command to print what it has."""

OVERLAY = {
    # The host may have a package named `nvidia` too, and the headers are spread over both.
    "nvidia/__init__.py": "import pkgutil\n__path__ = pkgutil.extend_path(__path__, __name__)\n",
}


def install(kit: Path, work: Path) -> Path:
    """The folder that holds the kit's packages. The host's own stay as they are."""
    wheels, packed = sorted(kit.glob("*.whl")), sorted(kit.glob("*.tar.xz"))
    if not wheels:
        sys.exit(f"{kit} has no wheels; run `make gpu-kit` where there is a network, and copy it")
    contents = map(Path.read_bytes, wheels + packed)
    digest = hashlib.sha256(b"".join([sys.executable.encode(), *contents]))
    site = work / f"site-{digest.hexdigest()[:12]}"
    if not site.exists():
        partial = site.with_suffix(".partial")
        shutil.rmtree(partial, ignore_errors=True)
        pip = [sys.executable, "-m", "pip", "--isolated", "--disable-pip-version-check", "install"]
        options = ["--quiet", "--no-index", "--no-deps", "--no-compile", "--target", partial]
        if subprocess.run([*pip, "--root-user-action=ignore", *options, *wheels]).returncode:
            version = "{}.{}".format(*sys.version_info)
            sys.exit(f"If the kit is for another Python, run `make gpu-kit KIT_PYTHON={version}`")
        for archive in packed:
            with tarfile.open(archive, "r|xz") as tar:
                # Debian 12's Python predates the filters, and later ones warn without one.
                tar.extraction_filter = getattr(tarfile, "data_filter", None)
                tar.extractall(partial)
        for name, text in OVERLAY.items():
            (partial / name).write_text(text)
        partial.rename(site)
    return site


def environment(site: Path) -> dict[str, str]:
    programs = [site / "bin", Path(sys.executable).parent, *os.get_exec_path()]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, programs)),
        # The source tree comes first: xdsl's wheel has `tests` and `benchmarks` packages too.
        "PYTHONPATH": f"{ROOT}{os.pathsep}{site}",
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "PYTEST_PLUGINS": "xdist.plugin",
        "PYTHONUNBUFFERED": "1",
        "HF_HUB_OFFLINE": "1",
        "ORT_DISABLE_TELEMETRY": "1",
    }


def commands(step: str, arguments: list[str], work: Path) -> list[list[str]]:
    python = [sys.executable, "-m"]
    if step == "tests":
        # Each process holds a CUDA context, and they take turns on the GPU.
        processes = ["--numprocesses=auto", "--maxprocesses=12", "--dist=worksteal"]
        return [
            # pytest's workers cannot say why they found no GPU.
            [sys.executable, "-c", "import tilewright as tw; tw.empty(1, device=tw.cuda())"],
            [*python, "pytest", "-m", "cuda", "--gpu", "--tb=short", *processes, *arguments],
        ]
    if step == "bench":
        zoo, models = str(work / "models"), takewhile(lambda x: x[:1] != "-", arguments)
        return [
            [*python, "benchmarks.torch_models", zoo, *models],
            [*python, "benchmarks", "gpu", zoo, "--models", *arguments],
        ]
    return [arguments]


def run_until(deadline: float, command: list[str], variables: dict[str, str]) -> int:
    """The command's exit status. Nothing that it started outlives it."""
    child = subprocess.Popen(command, env=variables, stdin=subprocess.DEVNULL, process_group=0)
    try:
        return child.wait(deadline - time.monotonic())
    except subprocess.TimeoutExpired:
        os.killpg(child.pid, signal.SIGINT)
        with contextlib.suppress(subprocess.TimeoutExpired):
            child.wait(GRACE_SECONDS)
        print("The step ran out of time; ask for less in one step", file=sys.stderr)
        return TIMED_OUT
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="python -m tests.gpu_kit",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--kit", type=Path, default=ROOT / "gpu-kit", help="default: gpu-kit")
    add("--work", type=Path, default=ROOT / "build" / "gpu-host", help="for packages and models")
    add("--limit", type=float, default=500, help="seconds until the step is interrupted")
    add("step", choices=("tests", "bench", "run"))
    add("arguments", nargs=argparse.REMAINDER)
    args = parser.parse_args()
    if args.step != "tests" and not args.arguments:
        parser.error(f"{args.step} needs an argument")
    # As an exception, so that the command's processes are ended too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    deadline, work = time.monotonic() + args.limit, args.work.resolve()
    variables = environment(install(args.kit, work))
    for command in commands(args.step, args.arguments, work):
        if status := run_until(deadline, command, variables):
            sys.exit(status)


if __name__ == "__main__":
    main()
