import os
import subprocess
import threading
from pathlib import Path

import pytest

import tilewright as tw
from tests.conftest import require_tool
from tilewright.runtime import native
from tilewright.runtime.host import threads


@pytest.fixture(autouse=True)
def sixteen_cpus(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.delenv("TILEWRIGHT_NUM_THREADS", raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(16)))
    monkeypatch.setattr(threads, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(threads, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(threads, "_CPUS", tmp_path)
    monkeypatch.setattr(threads, "_core_of", threads._core_of.__wrapped__)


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


@pytest.fixture(scope="module")
def c_program(tmp_path_factory: pytest.TempPathFactory) -> Path:
    program = tmp_path_factory.mktemp("c") / "default_threads"
    source = Path(__file__).parents[1] / "native" / "default_threads.c"
    flags = [f"-I{native.SOURCES}", *native.compiler_flags()]
    subprocess.check_call([require_tool("cc"), source, *flags, "-o", program])
    return program


def write_files(folder: Path, files: dict[str, str]) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text + "\n")


def quota_v1(group: str, microseconds: int) -> dict[str, str]:
    return {
        f"cpu/{group}/cpu.cfs_quota_us": str(microseconds),
        f"cpu/{group}/cpu.cfs_period_us": "100000",
    }


def siblings(of) -> dict[str, str]:
    return {f"cpu{cpu}/topology/thread_siblings_list": of(cpu) for cpu in range(16)}


PAIRED = siblings(lambda cpu: f"{cpu % 8},{cpu % 8 + 8}")
V1 = {"own": "6:cpuset:/other\n5:memory:/other\n4:cpuacct,cpu:/docker/x:y\n0::/"}


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"own": "0::/", "cpu.max": "max 100000"}, 16),
        ({"own": "0::/", "cpu.max": "350000 100000"}, 3),
        ({"own": "0::/", "cpu.max": "10000 100000"}, 1),
        ({"own": "0::/", "cpu.max": "6400000 100000"}, 16),
        ({"own": "0::/a/b", "a/cpu.max": "200000 100000", "a/b/cpu.max": "400000 100000"}, 2),
        (V1 | quota_v1(".", 500000), 5),
        (V1 | quota_v1(".", -1), 16),
        (V1 | quota_v1(".", -1) | quota_v1("docker/x:y", 300000), 3),
        (V1 | quota_v1("docker", 200000) | quota_v1("docker/x:y", -1), 2),
        (V1 | quota_v1("other", 200000), 16),
        ({}, 16),
        (PAIRED, 8),
        (PAIRED | {"own": "0::/", "cpu.max": "600000 100000"}, 6),
        (siblings(lambda cpu: f"{cpu},{cpu + 16}"), 16),
        (siblings(lambda cpu: f"{cpu & ~1}-{cpu | 1}" if cpu < 12 else str(cpu)), 10),
    ],
)
def test_the_cores_and_the_cgroup_quota_limit_it_in_python_and_in_c(
    tmp_path: Path, c_program: Path, files: dict[str, str], expected: int
) -> None:
    write_files(tmp_path, files)
    assert tw.num_threads() == expected
    assert int(subprocess.check_output([c_program], cwd=tmp_path)) == expected


@pytest.mark.parametrize(
    "files",
    [
        {"meminfo": f"MemTotal: 9 kB\nMemFree: 9 kB\nMemAvailable: {1 << 20} kB"},
        {"own": "0::/", "memory.max": str(1 << 30)},
        {"own": "0::/a/b", "a/memory.max": str(1 << 30), "a/b/memory.max": "max"},
        {"own": "0::/a/b", "memory.max": str(2 << 30), "a/b/memory.max": str(1 << 30)},
        V1 | {"memory/other/memory.limit_in_bytes": str(1 << 30)},
    ],
)
def test_the_allocator_reads_the_same_cgroups_for_their_memory_limits(
    tmp_path: Path, c_program: Path, files: dict[str, str]
) -> None:
    write_files(tmp_path, files)
    for megabytes, granted in (("1024", 1), ("1025", 0)):
        assert int(subprocess.check_output([c_program, megabytes], cwd=tmp_path)) == granted


def test_shared_work_keeps_its_order_and_the_limit(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    together, seen = threading.Barrier(3, timeout=30), set()

    def double(n: int) -> int:
        together.wait()
        seen.add(threading.get_ident())
        return 2 * n

    assert threads.in_parallel(double, range(12)) == list(range(0, 24, 2))
    assert len(seen) == 3
    with pytest.raises(ZeroDivisionError):
        threads.in_parallel(lambda n: 1 / n, [3, 2, 1, 0])


def test_the_costliest_waiting_job_starts_first(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")
    busy, done, order = threading.Event(), threading.Event(), list[int]()
    with threads.Crew() as crew:
        crew.add(lambda: busy.set() or done.wait(30))
        busy.wait(30)
        for cost in (2, 3, 1):
            crew.add(lambda cost=cost: order.append(cost), cost)
        crew.add(done.set)
    assert order == [3, 2, 1]


def test_a_crew_inside_another_shares_its_limit(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "2")
    done, before = threading.Event(), threading.active_count()
    with threads.Crew() as crew:
        crew.add(lambda: done.wait(30))
        counts = threads.in_parallel(lambda _: threading.active_count(), range(4))
        done.set()
    assert max(counts) <= before + 1
