import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.rpc.processes import connect, listening
from tests.runtime.samples import arithmetic
from tilewright.runtime.rpc.uploads import Uploads


def test_a_module_is_found_by_any_of_its_names_and_no_other(session, tmp_path, monkeypatch):
    path, unsent = tmp_path / "näme 1.tar", tmp_path / "unsent.tar"
    for file in (path, unsent):
        arithmetic().export_library(file)
    monkeypatch.chdir(tmp_path.parent)
    relative = path.relative_to(tmp_path.parent)
    there = session.upload(relative)
    session.upload(path.read_bytes(), "deep/er/bytes.tar")
    path.unlink()
    for name in (path, str(relative), path.name, there, "deep/er/bytes.tar"):
        assert session.load_module(name).inputs == arithmetic().inputs
    session.remove(path.name)
    for name in (path, path.name, unsent, "../" * 20 + str(unsent), "", "x" * 5000):
        for use in (session.load_module, session.remove):
            with pytest.raises(tw.Error, match="was not uploaded"):
                use(name)
    assert unsent.exists()


@pytest.mark.parametrize("name", ["../x", "a/../../x", "", ".", "ABSOLUTE"])
def test_an_upload_stays_in_its_folder(session, tmp_path, name):
    with pytest.raises(tw.Error, match="not inside the session's folder"):
        session.upload(b"data", name.replace("ABSOLUTE", str(tmp_path / "x")))
    assert not list(tmp_path.iterdir())


def test_bad_uploads_say_why(session, tmp_path):
    session.upload(b"no library", "junk.so")
    for action, text in [
        (lambda: session.upload(tmp_path / "absent"), "absent: No such file"),
        (lambda: session.upload(tmp_path), "has no files"),
        (lambda: session.upload(b"data"), "bytes have no name"),
        (lambda: session.upload(7), "string or a path, not int"),
        (lambda: session.upload(b"data", "a\0b"), "null character"),
        (lambda: session.upload(b"data", "x" * 300), "name too long"),
        (lambda: session.upload(b"data", "junk.so/below"), "cannot store"),
        (lambda: session.load_module("junk.so"), "not a .so or an uncompressed .tar"),
    ]:
        with pytest.raises(tw.Error, match=text):
            action()


def test_a_folder_replaces_its_namesake_whole(session, tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub" / "empty").touch()
    (tmp_path / "old").write_text("old")
    session.upload(tmp_path, "tree")
    (tmp_path / "old").rename(tmp_path / "new")
    there = Path(session.upload(tmp_path, "tree"))
    files = {str(f.relative_to(there)): f.read_text() for f in there.rglob("*") if f.is_file()}
    assert files == {"new": "old", "sub/empty": ""}


def peak_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmHWM:")[1].split()[0]) << 10


@pytest.mark.slow
def test_a_large_file_streams(server, tmp_path):
    data = np.random.default_rng(0).bytes(100_000_001)
    (tmp_path / "large").write_bytes(data)
    with connect(server) as remote:
        pids = server.pid, remote.get_function("test.pid")()
        before = [peak_bytes(pid) for pid in pids]
        tracemalloc.start()
        try:
            there = Path(remote.upload(tmp_path / "large"))
            _, client = tracemalloc.get_traced_memory()
        finally:
            tracemalloc.stop()
        assert there.read_bytes() == data
        growth = [peak_bytes(pid) - earlier for pid, earlier in zip(pids, before)]
    assert max(client, *growth) < len(data) / 2
    (tmp_path / "large").unlink()


def test_each_session_has_its_own_folder_and_limit():
    with listening(max_upload_mb=0.001) as server, connect(server) as a, connect(server) as b:
        there = a.upload(bytes(600), "one")
        a.upload(bytes(1000), "one")  # What it replaces does not count.
        with pytest.raises(tw.Error, match="1,000 already there are over the server's limit"):
            a.upload(bytes(1), "two")
        b.upload(bytes(1000), "two")
        for name in ("one", there):
            with pytest.raises(tw.Error, match="was not uploaded in this session"):
                b.load_module(name)
        a.remove("one")
        a.upload(bytes(1), "two")


@pytest.mark.parametrize("data", [b"12", b"1234"])
def test_a_file_that_changes_size_on_the_way_leaves_the_old_one(tmp_path, data):
    uploads = Uploads(tmp_path, 100)
    (uploads.folder / "file").write_bytes(b"old")
    uploads.begin("file", {".": 3})

    def complete():
        uploads.append(".", data)
        uploads.finish([])

    with pytest.raises(tw.Error, match="size changed"):
        complete()
    assert [file.read_bytes() for file in tmp_path.rglob("*") if file.is_file()] == [b"old"]


def test_a_local_session_removes_its_files():
    with tw.rpc.LocalSession() as session:
        there = Path(session.upload(b"data", "file"))
        assert there.exists()
    assert not there.parents[1].exists()
    with pytest.raises(tw.Error, match="has ended"):
        session.upload(b"data", "file")
