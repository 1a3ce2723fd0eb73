import ctypes
import os
import resource
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.runtime.native.probes import (
    Team,
    in_forked_child,
    in_fresh_process,
    is_asleep,
    thread_ids,
    wait_until,
)
from tilewright.backends.llvm.support import support_object
from tilewright.runtime.native import abi

CPUS = len(os.sched_getaffinity(0))
SIZES = sorted({1, 2, 3, 4 * min(CPUS, 8)})
JITS = ("orcjit", "mcjit")


@contextmanager
def held(team: Team, holder: int = 0) -> Iterator[None]:
    """A launch on another Python thread, which stays in its kernel until the block ends."""
    flags = np.zeros(2, np.int64)
    with ThreadPoolExecutor(1) as background:
        status = background.submit(team.launch, [team.call("hold", flags, holder)])
        try:
            wait_until(lambda: flags[0])
            yield
        finally:
            flags[1] = 1
        assert status.result() == abi.OK


@pytest.mark.parametrize("jit", JITS)
def test_teams_of_any_size_follow_one_another(jit: str) -> None:
    for threads in (3, 1, 5, 2, 5):
        assert Team(threads, jit).census() == [threads] * threads


@pytest.mark.parametrize("threads", SIZES)
def test_barriers_order_calls_and_the_stages_inside_one(threads: int) -> None:
    team = Team(threads)
    a, b = team.cells(), team.cells()
    bump = team.call("bump", a, threads, parallel=False)
    calls = [bump, team.call("relay", a, b), team.call("relay", b, a), bump, bump]
    calls += [team.call("round_trip", a, b)]
    for _ in range(20):
        assert team.launch(calls * 25) == abi.OK
    assert a.tolist() == [20 * 25 * 7] * threads


def test_a_serial_call_is_a_team_of_one() -> None:
    team = Team(3)
    serial, parallel = team.cells(), team.cells()
    team.launch([team.call("census", parallel), team.call("census", serial, parallel=False)])
    assert (serial.tolist(), parallel.tolist()) == ([1, 0, 0], [3, 3, 3])


def test_arguments_come_from_the_frame_and_the_weights() -> None:
    team = Team(2)
    weights = (ctypes.c_int64 * 2)(7000, 9000)
    team.context.native.weights = ctypes.addressof(weights)
    args = [abi.Arg(2, 5), abi.Arg(~1, 1), abi.Arg(~0, -1), *range(5000)]
    seen = np.zeros(len(args), np.int64)
    team.launch([team.call("echo", seen, len(args), *args)] * 200, frame=[100, 200])
    assert seen.tolist() == [205, 9001, 6999, *range(5000)]


def test_each_thread_has_its_own_aligned_scratch() -> None:
    team = Team(3)
    places = team.cells()
    team.launch([team.call("locate", places)], scratch=1000)
    block = team.context.native.scratch
    assert not (places % 64).any()
    assert np.diff([*places, block.data + block.capacity]).min() >= 1000


@pytest.mark.parametrize("scratch", [-1, 2**46, 2**62, 2**63 - 1])
def test_impossible_scratch_runs_nothing(scratch: int) -> None:
    team = Team(4)
    cells = team.cells()
    assert team.launch([team.call("census", cells)], scratch) == abi.NO_SCRATCH
    assert not cells.any()
    assert team.census() == [4] * 4


def test_times_are_appended_for_each_call() -> None:
    team = Team(2)
    times = np.full(4, -1, np.int64)
    team.context.native.times = times.ctypes.data
    cells = team.cells()
    team.launch([team.call("census", cells), team.call("census", cells, parallel=False)])
    team.launch([team.call("census", cells, parallel=False)])
    assert (times >= 0).tolist() == [True, True, True, False]
    assert team.context.native.times == times[3:].ctypes.data


def test_a_launch_that_finds_the_pool_busy_runs_alone() -> None:
    second = Team(2)
    with held(Team(2)):
        assert second.census() == [1, 0]
    assert second.census() == [2, 2]


def test_many_python_threads_launch_at_once() -> None:
    def launch_often(threads: int) -> set[int]:
        team = Team(threads)
        a, b = team.cells(), team.cells()
        calls = [team.call("round_trip", a, b)] * 10
        counts = set()
        for _ in range(200):
            a[:] = 0
            team.launch(calls)
            counts.add(int(a[0]))
        return counts

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(launch_often, [2, 3, 2, 4])) == [{20}] * 4


def workers_come_lazily_and_sleep_when_idle() -> None:
    team = Team(3)
    before = thread_ids()
    team.launch([team.call("census", team.cells(), parallel=False)])
    assert thread_ids() == before
    team.census()
    workers = thread_ids() - before
    assert len(workers) == 2
    wait_until(lambda: all(map(is_asleep, workers)))

    def cpu_time() -> list[int]:
        # Linux derives the clock of a thread's CPU time from its id.
        return [time.clock_gettime_ns(~worker << 3 | 6) for worker in workers]

    time.sleep(0.02)
    asleep = cpu_time()
    time.sleep(0.1)
    assert cpu_time() == asleep
    assert team.census() == [3, 3, 3]

    with held(team, holder=1):  # They also sleep at a barrier that takes long.
        wait_until(lambda: all(map(is_asleep, workers)))


def test_workers_come_lazily_and_sleep_when_idle() -> None:
    in_fresh_process(workers_come_lazily_and_sleep_when_idle)


def modules_come_and_go_and_then_it_forks(jit: str) -> None:
    def mappings() -> int:
        return Path("/proc/self/maps").read_text().count("xp ")

    assert Team(2, jit).census() == [2, 2]
    threads, code = thread_ids(), mappings()
    for _ in range(200):
        assert Team(2, jit).census() == [2, 2]
    assert (thread_ids(), mappings()) == (threads, code)

    survivor = Team(3, jit)
    in_forked_child(lambda: survivor.census() == Team(3, jit).census() == [3, 3, 3])
    with held(Team(2, jit)):
        in_forked_child(lambda: survivor.census() == [3, 3, 3])
    assert survivor.census() == [3, 3, 3]


@pytest.mark.parametrize("jit", JITS)
def test_modules_come_and_go_and_then_it_forks(jit: str) -> None:
    in_fresh_process(modules_come_and_go_and_then_it_forks, jit)


def the_team_shrinks_if_threads_cannot_be_made() -> None:
    team = Team(4)
    team.launch([team.call("census", team.cells(), parallel=False)])
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.getrlimit(resource.RLIMIT_AS)
    resource.setrlimit(resource.RLIMIT_AS, (in_use + (3 << 20), limits[1]))  # Room for one stack.
    limited = team.census()
    resource.setrlimit(resource.RLIMIT_AS, limits)
    assert limited == [2, 2, 0, 0]
    assert team.census() == [4, 4, 4, 4]


def test_the_team_shrinks_if_threads_cannot_be_made() -> None:
    in_fresh_process(the_team_shrinks_if_threads_cannot_be_made)


def a_worker_is_kept_off_one_cpu() -> None:
    before = thread_ids()
    allowed = os.sched_getaffinity(0)
    Team(2).census()
    (worker,) = thread_ids() - before
    assert len(allowed - os.sched_getaffinity(worker)) == 1
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.skipif(CPUS < 2, reason="needs two CPUs")
def test_a_worker_is_kept_off_one_cpu() -> None:
    in_fresh_process(a_worker_is_kept_off_one_cpu)


def test_support_code_is_for_linux_on_two_architectures() -> None:
    elf_machine = slice(18, 20)
    assert support_object("aarch64-linux-gnu")[elf_machine] == (183).to_bytes(2, "little")
    with pytest.raises(tw.Error, match=r"riscv64-linux-gnu.*use x86_64-linux-gnu or"):
        support_object("riscv64-linux-gnu")
