import ctypes
import io
import tarfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, reference
from tests.runtime.deployed import cpu_only, dynamic, runs_released_files
from tilewright.runtime.files import archive, link
from tilewright.runtime.files.problems import VERSION

MODEL, FEEDS = dynamic()
RELEASED = Path(__file__).parent / "released"


@pytest.fixture
def no_dlopen(monkeypatch):
    """Whatever is refused must be refused before the system's loader sees it."""
    monkeypatch.setattr(ctypes, "CDLL", lambda *_: pytest.fail("a bad library was loaded"))


def assert_refused(path, data, message=""):
    path.write_bytes(data)
    with pytest.raises(tw.Error, match=f"cannot load {path}: .*{message}"):
        tw.load_module(path)


def test_truncated(exported, tmp_path, no_dlopen):
    data = exported.read_bytes()
    for size in (0, 3, 20, *range(300, len(data), 1531), *range(len(data) - 2048, len(data), 256)):
        assert_refused(tmp_path / exported.name, data[:size], "(truncated|damaged)")
    assert_refused(tmp_path / exported.name, data[:-1], "truncated")


def test_altered(exported, tmp_path, no_dlopen):
    data = exported.read_bytes()
    for index in (*range(0, len(data), len(data) // 150 | 1), *range(len(data) - 32, len(data))):
        altered = bytearray(data)
        altered[index] ^= 0x10
        assert_refused(tmp_path / exported.name, altered)


def test_altered_checksum_of_a_header(exported, tmp_path, no_dlopen):
    data = exported.read_bytes()
    header = data.rindex(b"checksums.json\0")
    for index in range(header + 148, header + 156):
        altered = bytearray(data)
        altered[index] ^= 0x10
        assert_refused(tmp_path / exported.name, altered)


def test_altered_weight(lib, exported, tmp_path, no_dlopen):
    weight = lib.artifact.weights[0].tobytes()
    data = exported.read_bytes().replace(weight, bytes(len(weight)))
    assert_refused(tmp_path / exported.name, data, r"altered: the checksum of weights\.bin")


def test_newer_version(lib, suffix, tmp_path, monkeypatch):
    with monkeypatch.context() as later:
        later.setattr(link if suffix == ".so" else archive, "version_of", lambda _: VERSION + 1)
        lib.export_library(tmp_path / f"m{suffix}")
    with pytest.raises(tw.Error, match=rf"format version {VERSION + 1}.*upgrade"):
        tw.load_module(tmp_path / f"m{suffix}")


@cpu_only
def test_missing_feature(lib, suffix, tmp_path, no_dlopen):
    machine = replace(lib.artifact.machine, features=("avx1024",))
    path = tmp_path / f"m{suffix}"
    tw.Module.from_artifact(replace(lib.artifact, machine=machine)).export_library(path)
    with pytest.raises(tw.Error, match=rf"m\{suffix}: .*lacks: avx1024"):
        tw.load_module(path)


def test_what_is_no_export(tmp_path):
    assert_refused(tmp_path / "m.tar", MODEL.SerializeToString(), r"use tw\.compile")
    foreign = Path(np._core._multiarray_umath.__file__).read_bytes()
    assert_refused(tmp_path / "m.so", foreign, "Tilewright did not export it")
    with pytest.raises(tw.Error, match=r"absent\.so: No such file"):
        tw.load_module(tmp_path / "absent.so")
    with pytest.raises(tw.Error, match="Is a directory"):
        tw.load_module(tmp_path)


@pytest.mark.parametrize(
    ("name", "kind", "message"),
    [
        ("../outside", tarfile.REGTYPE, "escapes"),
        ("a/../../outside", tarfile.REGTYPE, "escapes"),
        ("{folder}/outside", tarfile.REGTYPE, "escapes"),
        ("link", tarfile.SYMTYPE, "is a link"),
        ("extra", tarfile.REGTYPE, "no checksum for 'extra'"),
    ],
)
def test_foreign_member(lib, tmp_path, name, kind, message):
    path = tmp_path / "inner" / "m.tar"
    path.parent.mkdir()
    lib.export_library(path)
    member = tarfile.TarInfo(name.format(folder=tmp_path))
    member.type = kind
    with tarfile.open(path, "a") as tar:
        tar.addfile(member, io.BytesIO())
    assert_refused(path, path.read_bytes(), message)
    assert set(tmp_path.rglob("*")) == {path.parent, path}


def test_a_deeply_nested_manifest(tmp_path):
    member, text = tarfile.TarInfo("manifest.json"), b"[" * 200_000
    member.size = len(text)
    with tarfile.open(path := tmp_path / "m.tar", "w") as tar:
        tar.addfile(member, io.BytesIO(text))
    assert_refused(path, path.read_bytes(), r"manifest\.json is malformed")


def test_an_archive_may_be_repacked(lib, tmp_path):
    lib.export_library(tmp_path / "m.tar")
    (tmp_path / "parts").mkdir()
    with tarfile.open(tmp_path / "m.tar") as tar:
        for member in tar:
            (tmp_path / "parts" / member.name).write_bytes(tar.extractfile(member).read())
    with tarfile.open(tmp_path / "again.tar", "w") as tar:
        tar.add(tmp_path / "parts", ".")
    assert_close(tw.load_module(tmp_path / "again.tar").run(FEEDS[0]), reference(MODEL, FEEDS[0]))


@runs_released_files
@pytest.mark.parametrize("name", ["v1.so", "v1.tar", "v2-levels.so"])
def test_files_of_earlier_releases(name):
    """Never regenerate these. A new format version adds files of its own."""
    loaded = tw.load_module(RELEASED / name)
    weights = np.arange(30, dtype=np.float32).reshape(6, 5) / 8 - 2
    x = FEEDS[2]["x"]
    want = [np.maximum(x @ weights + np.arange(5, dtype=np.float32), 0)]
    assert_close(loaded.run({"x": x}), want)
    stepped = tw.DebugGraphModule(loaded["debug_create"]("default", tw.cpu()))
    stepped.run(x=x)
    assert_close([stepped.get_output(0).numpy()], want)


@pytest.mark.cuda
@pytest.mark.parametrize("name", ["v1-cuda.so", "v1-cuda.tar"])
def test_cuda_files_of_version_1_run_with_no_host_code(name, simulator, tmp_path):
    """Never regenerate these."""
    tw.load_module(RELEASED / name).export_library(tmp_path / "again.tar")
    loaded = tw.load_module(tmp_path / "again.tar")
    simulator.admit(loaded.artifact)
    want = [np.maximum(np.arange(30, dtype=np.float32).reshape(6, 5) / 8 - 2, 0)[[4, -1]]]
    assert_close(loaded.run({"ids": [4, -1]}), want)
    graph = tw.CudaGraphModule(loaded["cuda_graph_create"]())
    graph.run(ids=[4, -1])
    assert_close([graph.get_output(0).numpy()], want)
    with pytest.raises(tw.Error, match="index 6 is out of range"):
        loaded.run({"ids": [6]})
    with pytest.raises(tw.Error, match="compile it here with the target 'cuda'"):
        loaded.enqueue({"ids": [0]}, 0, tw.empty)


def test_a_file_has_the_lowest_version_that_can_hold_it(exported, target):
    version = 2 if target == "cuda" else 3
    assert b'{"format":"tilewright","version":%d}' % version in (data := exported.read_bytes())
    assert exported.suffix == ".tar" or data[-12] == version
    assert b"shared_bytes" not in data or target == "cuda"
