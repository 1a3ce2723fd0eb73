import pytest


@pytest.fixture(scope="session", params=["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
def target(request) -> str:
    """Runs a test on the CPU and on the GPU."""
    return request.param
