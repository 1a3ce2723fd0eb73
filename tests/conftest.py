"""Settings that every test shares. Import with `from tests.conftest import require_tool`."""

import importlib
import importlib.util
import os
import shutil
from pathlib import Path
from types import ModuleType
from typing import NoReturn

import pytest

from tilewright.compiler import pipeline

pipeline.VERIFY_EACH_PASS = True

# Fixtures wider than one test compile before `private_compile_cache` applies.
os.environ["TILEWRIGHT_CACHE_DIR"] = "off"
os.environ.pop("TILEWRIGHT_TUNING_LOG", None)
# Otherwise importing ONNX Runtime reports to its makers.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

pytest.register_assert_rewrite("tests.models")


@pytest.fixture(autouse=True)
def private_compile_cache(
    tmp_path_factory: pytest.TempPathFactory, monkeypatch: pytest.MonkeyPatch
) -> Path:
    """An empty cache for each test, so that it really compiles and leaves the user's alone."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(folder))
    return folder


def require_tool(name: str) -> str:
    """The path of a program. Without it the test is skipped, or fails in CI."""
    return shutil.which(name) or _missing(name)


def require_module(name: str) -> ModuleType:
    """An optional Python package. Without it the test is skipped, or fails in CI."""
    if importlib.util.find_spec(name) is None:
        _missing(name)
    return importlib.import_module(name)


def require_file(path: Path) -> Path:
    """A file that the Makefile fetches. Without it the test is skipped, or fails in CI."""
    return path if path.exists() else _missing(str(path))


def _missing(name: str) -> NoReturn:
    if os.environ.get("CI") == "true":
        pytest.fail(f"{name} is not installed; .ci/run must install it")
    pytest.skip(f"{name} is not installed")
