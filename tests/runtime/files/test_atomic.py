import os
import signal
import stat
import struct
import subprocess
import sys
from pathlib import Path

import pytest

from tests.runtime.deployed import cpu_only
from tilewright.runtime.files.atomic import writing

ACCESS_LIST = "system.posix_acl_access"
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can give a file away")


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def write(path, text="new"):
    with writing(path) as staged:
        staged.write_text(text)


@pytest.fixture
def old(tmp_path):
    (path := tmp_path / "old").write_text("old")
    return path


@cpu_only
def test_an_export_keeps_the_permissions(lib, suffix, tmp_path):
    (path := tmp_path / f"model{suffix}").touch(0o600)
    lib.export_library(path)
    assert (mode(path), path.stat().st_size > 0) == (0o600, True)


@pytest.mark.parametrize("wanted", [0o600, 0o640, 0o400, 0o775])
def test_any_file_keeps_its_mode_and_is_private_meanwhile(old, wanted):
    old.chmod(wanted)
    (link := old.with_name("link")).symlink_to(old)
    with writing(link) as staged:
        staged.write_text("new")
        assert mode(staged.parent) == 0o700
    assert (old.read_text(), mode(old), link.is_symlink()) == ("new", wanted, True)


def test_a_new_file_follows_the_umask(old):
    write(new := old.with_name("new"))
    assert mode(new) == mode(old)


@as_root
def test_the_owner_and_the_group_stay(old):
    os.chown(old, 1234, 5678)
    write(old)
    assert (old.stat().st_uid, old.stat().st_gid) == (1234, 5678)


@as_root
def test_another_group_gains_nothing(old, monkeypatch):
    def refuse(*_):
        raise PermissionError

    os.chown(old, -1, 5678)
    old.chmod(0o664)
    monkeypatch.setattr(os, "chown", refuse)
    write(old)
    assert mode(old) == 0o644


def test_the_access_list_stays_and_the_folder_adds_none(old):
    # The owner, user 1234, the group, the mask and others: a tag, permissions and an id each.
    entries = [(1, 6, -1), (2, 4, 1234), (4, 0, -1), (16, 4, -1), (32, 0, -1)]
    listed = struct.pack("<I", 2) + b"".join(struct.pack("<HHi", *entry) for entry in entries)
    (plain := old.with_name("plain")).touch(0o640)
    try:
        os.setxattr(old, ACCESS_LIST, listed)
    except OSError:
        pytest.skip("the file system has no access control lists")
    write(old)
    assert os.getxattr(old, ACCESS_LIST) == listed
    os.setxattr(old.parent, "system.posix_acl_default", listed)
    write(plain)
    assert ACCESS_LIST not in os.listxattr(plain)


def test_the_next_write_clears_up_after_a_killed_one(old):
    code = f"""
import os, pathlib
from tilewright.runtime.files.atomic import writing
with writing(pathlib.Path({str(old)!r})) as staged:
    staged.write_text("half")
    os.kill(os.getpid(), 9)
"""
    assert subprocess.run([sys.executable, "-c", code]).returncode == -signal.SIGKILL
    assert len(os.listdir(old.parent)) == 2
    (users := old.with_name(".tilewright-settings")).mkdir()
    os.utime(users, (0, 0))
    write(old.with_name("other"))
    assert sorted(os.listdir(old.parent)) == [users.name, "old", "other"]
    assert old.read_text() == "old"


def test_a_write_in_progress_is_left_alone(old: Path):
    with writing(old) as staged:
        staged.write_text("slow")
        os.utime(staged.parent, (0, 0))
        write(old.with_name("other"))
    assert old.read_text() == "slow"
