"""Gives the tests marked `cuda` a device: the simulator, or a real GPU under `pytest --gpu`."""

import ctypes
import importlib.util
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.cuda_sim.build_driver import driver_folder
from tests.cuda_sim.calls import take_calls
from tests.cuda_sim.environment import search_paths, without_simulator
from tests.cuda_sim.record_sources import start_recording, store

UNDER_SIMULATOR = hasattr(sys.modules.get("sitecustomize"), "start_recording")
"""Whether pytest itself was started with the simulator, as by `make cuda-sim`."""

FIND_GPU = "import pycuda.driver as cuda; cuda.init(); print(cuda.Device(0).name())"


class Simulator:
    """The stand-in driver, loaded into this process."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Once it is loaded, every search for libcuda.so.1 finds it by name.
        self._driver = ctypes.CDLL(str(folder / "libcuda.so.1"))
        self._driver.cuda_sim_take_fault.restype = ctypes.c_char_p
        if not UNDER_SIMULATOR:
            start_recording(folder)

    def take_fault(self) -> str:
        """Finish all work. If a kernel faulted, say how, and make its context usable again."""
        return self._driver.cuda_sim_take_fault().decode()

    def admit(self, artifact) -> None:
        """Make the code of a module loadable although it was not compiled under the simulator."""
        ptx = artifact.support.rstrip(b"\0")
        store([artifact.code, ptx], artifact.source, [], ptx, self.folder.parent / "sources")

    take_calls = staticmethod(take_calls)


@dataclass(frozen=True)
class Machine:
    simulator: Simulator | None = None
    missing: str = ""
    """Why the tests cannot run, if they cannot."""


MACHINE = pytest.StashKey[Machine]()


def has_gpu() -> bool:
    # In a child, since a process cannot unload one driver to try another.
    command = [sys.executable, "-c", FIND_GPU]
    found = subprocess.run(command, env=without_simulator(), capture_output=True, text=True)
    return found.returncode == 0 and "simulated" not in found.stdout


def choose_machine(wants_gpu: bool) -> Machine:
    if wants_gpu and UNDER_SIMULATOR:
        return Machine(missing="--gpu cannot be used under the simulator")
    if not all(importlib.util.find_spec(name) for name in ("pycuda", "cuda", "nvidia")):
        return Machine(missing="pycuda or NVRTC is not installed; `make test` installs them")
    if not wants_gpu and shutil.which("g++") and platform.machine() in ("x86_64", "aarch64"):
        return Machine(Simulator(driver_folder()))
    if has_gpu():
        return Machine()
    return Machine(missing="there is no GPU" + ("" if wants_gpu else ", nor g++ to simulate one"))


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--gpu", action="store_true", help="run the cuda tests on a real GPU")


def pytest_collection_finish(session: pytest.Session) -> None:
    """Before any test, so that none has found the driver missing and remembered it."""
    if any(item.get_closest_marker("cuda") for item in session.items):
        wants_gpu = session.config.getoption("gpu")
        machine = session.config.stash[MACHINE] = choose_machine(wants_gpu)
        if wants_gpu and machine.missing:
            pytest.exit(machine.missing, returncode=1)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Iterator[None]:
    """Only a cuda test's child processes get the simulator, those of its wider fixtures too."""
    with pytest.MonkeyPatch.context() as patch:
        if item.get_closest_marker("cuda") and (simulator := item.config.stash[MACHINE].simulator):
            for variable, value in search_paths(simulator.folder).items():
                patch.setenv(variable, value)
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if item.get_closest_marker("cuda") and (missing := item.config.stash[MACHINE].missing):
        if os.environ.get("CI") == "true":
            pytest.fail(missing, pytrace=False)
        pytest.skip(missing)


@pytest.fixture(autouse=True)
def no_kernel_faults(request: pytest.FixtureRequest) -> Iterator[None]:
    """Fails the test whose kernel faulted, even if it never waited for the kernel."""
    yield
    simulator = request.config.stash.get(MACHINE, Machine()).simulator
    if simulator and (fault := simulator.take_fault()):
        pytest.fail(fault, pytrace=False)


@pytest.fixture
def simulator(request: pytest.FixtureRequest) -> Simulator:
    """For a cuda test that makes sense only on the simulator. A real GPU skips it."""
    assert request.node.get_closest_marker("cuda"), "mark this test with pytest.mark.cuda"
    return request.config.stash[MACHINE].simulator or pytest.skip("needs the simulator")
