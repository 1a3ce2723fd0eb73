import pytest

from tests.cuda_sim.counters import take_counts


@pytest.fixture
def launched(simulator, monkeypatch):
    """A function that gives the counts of the CUDA functions that ran since it was last called."""
    monkeypatch.setenv("CUDA_SIM_COUNT", "1")
    take_counts()
    return take_counts
