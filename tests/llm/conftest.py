import pytest

from tests.llm import folders
from tilewright import llm


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return folders.genai(tmp_path_factory.mktemp("genai"))


@pytest.fixture(scope="session")
def cache(tmp_path_factory):
    return tmp_path_factory.mktemp("shared_cache")


@pytest.fixture
def load(cache, monkeypatch):
    """`llm.load`, with one compile cache for all these tests."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", str(cache))
    return llm.load


@pytest.fixture
def model(load, folder):
    return load(folder, chunk_size=8)


@pytest.fixture(scope="session")
def reference(folder):
    return folders.Reference(folder)
