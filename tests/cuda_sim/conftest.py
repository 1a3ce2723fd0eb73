import pytest


@pytest.fixture
def cuda(simulator, monkeypatch):
    """`pycuda.driver` with a current context, on a simulator with its default settings."""
    import pycuda.driver

    for setting in ("ARCH", "COUNT", "DEVICES", "MEMORY_MB", "ORDER", "SANITIZE"):
        monkeypatch.delenv(f"CUDA_SIM_{setting}", raising=False)
    monkeypatch.delenv("CUDA_LAUNCH_BLOCKING", raising=False)
    pycuda.driver.init()
    context = pycuda.driver.Device(0).retain_primary_context()
    context.push()
    yield pycuda.driver
    context.pop()
