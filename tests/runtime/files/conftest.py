import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.runtime.deployed import dynamic


@pytest.fixture(scope="session", params=[".so", ".tar"])
def suffix(request):
    if request.param == ".so":
        require_tool("cc")
    return request.param


@pytest.fixture(scope="session")
def lib(target):
    return tw.compile(dynamic()[0], target)


@pytest.fixture(scope="session")
def exported(lib, suffix, tmp_path_factory):
    """Tests must not change this file."""
    path = tmp_path_factory.mktemp("exported") / f"model{suffix}"
    lib.export_library(path)
    return path
