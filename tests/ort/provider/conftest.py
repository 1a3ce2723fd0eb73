import json
import os
import shutil
from unittest import mock

import onnx
import onnxruntime
import pytest

from tests.conftest import require_tool
from tilewright import ort
from tilewright.ort.provider.patch import NAME


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    require_tool("cc")
    with mock.patch.dict(os.environ, TILEWRIGHT_CACHE_DIR=str(tmp_path_factory.mktemp("provider"))):
        return ort.provider_library()


@pytest.fixture
def cached_library(library, private_compile_cache):
    """Spares a child process the building of the library."""
    shutil.copy(library, private_compile_cache)


class Sessions:
    """Makes sessions with the provider, and keeps what it did with the latest one."""

    def __init__(self, report):
        self.report = report

    def __call__(self, model, config=None, threads=2, settings=None, **options):
        settings = settings or onnxruntime.SessionOptions()
        settings.intra_op_num_threads = threads
        for key, value in (config or {}).items():
            settings.add_session_config_entry(key, str(value))
        self.report.write_text("")
        providers = [(NAME, {"report": self.report, **options}), "CPUExecutionProvider"]
        model = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
        return onnxruntime.InferenceSession(model, settings, providers, enable_fallback=0)

    def _all(self, field):
        return [x for line in self.report.read_text().splitlines() for x in json.loads(line)[field]]

    @property
    def parts(self):
        return [sorted(claim["operators"]) for claim in self._all("claims")]

    @property
    def left(self):
        return {name: x["reason"] for x in self._all("left") for name in x["nodes"]}


@pytest.fixture
def sessions(library, tmp_path):
    onnxruntime.register_execution_provider_library("Tilewright", str(library))
    yield Sessions(tmp_path / "report")
    onnxruntime.unregister_execution_provider_library("Tilewright")
