"""Every server here is on loopback."""

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.runtime.rpc.processes import connect, start_server


@pytest.fixture(scope="module", autouse=True)
def grpc():
    return require_module("grpc")


@pytest.fixture(scope="module")
def server(grpc):
    with start_server() as server:
        yield server


@pytest.fixture(scope="module")
def remote(server):
    """Shared, since a worker takes a moment to start."""
    with connect(server) as session:
        yield session


@pytest.fixture(scope="module")
def local():
    with tw.rpc.LocalSession() as session:
        yield session


@pytest.fixture(params=["remote", "local"])
def session(request):
    return request.getfixturevalue(request.param)
