import os
from pathlib import Path

import pytest

import tilewright as tw
from tilewright.runtime import threads


@pytest.fixture(autouse=True)
def sixteen_cpus(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)


def test_each_source_overrides_the_next(monkeypatch: pytest.MonkeyPatch) -> None:
    assert tw.num_threads() == 16
    monkeypatch.setenv("OMP_NUM_THREADS", "many")
    assert tw.num_threads() == 16
    monkeypatch.setenv("OMP_NUM_THREADS", "6,2")
    assert tw.num_threads() == 6
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "40")
    assert tw.num_threads() == 40


@pytest.mark.parametrize("text", ["0", "-2", "1.5", "all", "100000"])
def test_a_bad_count_is_an_error(text: str, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", text)
    with pytest.raises(tw.Error, match=f"TILEWRIGHT_NUM_THREADS is '{text}'; set it"):
        tw.num_threads()


V1 = {"own": "5:memory:/x\n4:cpu,cpuacct:/docker/x", "cpu/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"own": "0::/", "cpu.max": "max 100000"}, 16),
        ({"own": "0::/", "cpu.max": "350000 100000"}, 3),
        ({"own": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"own": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"own": "0::/a/b", "a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        ({**V1, "cpu/cpu.cfs_quota_us": "500000"}, 5),
        ({**V1, "cpu/cpu.cfs_quota_us": "-1"}, 16),
    ],
)
def test_the_cgroup_quota_limits_it(tmp_path: Path, files: dict[str, str], expected: int) -> None:
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert tw.num_threads() == expected
