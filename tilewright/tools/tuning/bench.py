"""What a worker does: builds candidates, checks them, and times them beside the default."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any, TypeAlias, TypeVar

import numpy as np

from tilewright.compiler.tuning_log import Config, identity
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.timeline import Timeline
from tilewright.runtime.host.features import check_machine
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.runtime.rpc.proxies import RemoteModule
from tilewright.runtime.rpc.session import Session
from tilewright.runtime.tensors.device import CPU
from tilewright.runtime.tensors.tensor import tensor
from tilewright.target import parse_target
from tilewright.tools.checking.differences import differences
from tilewright.tools.tuning.harness import FILLER, Harness, config_of, filler_shape, moves_from
from tilewright.tools.tuning.results import Move, Profile, Race, Trial
from tilewright.tools.tuning.tasks import Task

_T = TypeVar("_T")
_Loaded: TypeAlias = Module | RemoteModule
_TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
_TOLERANCE = 1e-4
_KERNEL_ROUNDS = 5


@dataclass(frozen=True)
class Setup:
    target: str
    opt_level: int
    connect: Callable[[], Session] | None = None
    """Opens a session, if the candidates are to run on a server."""


@dataclass(frozen=True)
class Conditions:
    """How to measure a kernel: at the model's sizes, and with `footprint` bytes read in between."""

    dims: dict[str, int]
    footprint: int
    seconds: float
    """How long to time the candidate, and then the default, in each round."""


@dataclass(frozen=True)
class _Baseline:
    harness: Harness
    lib: _Loaded
    feeds: dict[str, object]
    outputs: list[Array]
    moves: tuple[Move, ...]


def _seconds(timeline: Timeline) -> dict[str, float]:
    seconds: dict[str, float] = defaultdict(float)
    for call in timeline.calls:
        for key in call.nodes:
            seconds[key] += max(call.seconds, 1e-9)
    return dict(seconds)


def _paired(first: Callable[[], _T], second: Callable[[], _T], round_: int) -> tuple[_T, _T]:
    """Calls both, swapping the order each round so that a drift in speed favours neither."""
    if round_ % 2:
        later = second()
        return first(), later
    return first(), second()


def _mismatch(got: Sequence[Array], want: Sequence[Array], dtypes: Iterable[str]) -> str:
    tolerance = max((_TOLERANCES.get(x, _TOLERANCE) for x in dtypes), default=_TOLERANCE)
    ours, theirs = ({str(n): x for n, x in enumerate(arrays)} for arrays in (got, want))
    wrong = (x for x in differences(ours, theirs, tolerance) if not x.agrees)
    return next((f"output {x.name} differs from the default's: {x.detail}" for x in wrong), "")


class Bench:
    def __init__(self, setup: Setup) -> None:
        self._target, self._opt_level = parse_target(setup.target), setup.opt_level
        self._session = setup.connect() if setup.connect else None
        self._baselines: dict[str, _Baseline] = {}
        self._filler: object = None

    def identity(self) -> dict[str, Any]:
        """What the target means on this machine, which must be able to run it."""
        target = self._target
        if not target.gpu:
            check_machine(Machine(target.text, target.triple, target.features))
        return identity(target)

    def profile(self, artifact: Artifact, feeds: Mapping[str, Array], seconds: float) -> Profile:
        timeline: Timeline = self._load(artifact)["time_kernels"](feeds, seconds)
        touched: dict[object, int] = defaultdict(int)
        for x in (x for call in timeline.calls for x in call.arguments):
            reach = x.offset + x.size if x.space == "arena" else x.touched
            touched[x.space, x.base] = max(touched[x.space, x.base], reach)
        total = sum(max(call.seconds, 1e-9) for call in timeline.calls)
        return Profile(_seconds(timeline), total, sum(touched.values()), timeline.simulated)

    def trial(
        self, task: Task, config: Config, conditions: Conditions, rounds: int, cutoff: float
    ) -> Trial:
        """Builds, checks and times a candidate. Stops early if its median ratio passes `cutoff`."""
        baseline = self._baseline(task, conditions)
        if config == task.start and not rounds:
            return Trial(config, moves=baseline.moves)
        try:
            artifact, decisions = baseline.harness.build(config, self._target, self._opt_level)
        except Error as error:
            return Trial(config, failure=str(error))
        config, lib = config_of(decisions), self._load(artifact)
        outputs = lib.run(baseline.feeds)[:-1]
        if failure := _mismatch(outputs, baseline.outputs, baseline.harness.dtypes):
            return Trial(config, failure=failure)

        def time(lib: _Loaded) -> float:
            return _seconds(lib["time_kernels"](baseline.feeds, conditions.seconds))[task.key]

        times: list[float] = []
        ratios: list[float] = []
        while len(ratios) < rounds and not (ratios and median(ratios) > cutoff):
            old, new = _paired(partial(time, baseline.lib), partial(time, lib), len(ratios))
            times.append(new)
            ratios.append(new / old)
        seconds = median(times) if times else None
        return Trial(config, tuple(ratios), seconds, tuple(moves_from(decisions)))

    def race(
        self,
        artifacts: tuple[Artifact, Artifact],
        feeds: Mapping[str, Array],
        seconds: float,
        rounds: int,
    ) -> Race:
        self._baselines.clear()
        old, new = map(self._load, artifacts)
        want, got = old.run(feeds), new.run(feeds)
        dtypes = {x.dtype.name for x in (*want, *feeds.values(), *artifacts[0].weights)}
        repeatable = not _mismatch(old.run(feeds), want, dtypes)  # A model may draw at random.
        if repeatable and (failure := _mismatch(got, want, dtypes)):
            return Race(failure=failure)

        def whole(lib: _Loaded) -> float:
            lib["time_runs"](feeds, 0)  # Refills the caches, which the other module used.
            return median(lib["time_runs"](feeds, seconds).seconds)

        def parts(lib: _Loaded) -> dict[str, float]:
            return _seconds(lib["time_kernels"](feeds, seconds))

        kernels = [
            _paired(partial(parts, old), partial(parts, new), n) for n in range(_KERNEL_ROUNDS)
        ]
        shared = kernels[0][0].keys() & kernels[0][1].keys()
        runs = [_paired(partial(whole, old), partial(whole, new), n) for n in range(rounds)]
        return Race(
            tuple(a for a, _ in runs),
            tuple(b for _, b in runs),
            {key: median(b[key] / a[key] for a, b in kernels) for key in shared},
        )

    def _load(self, artifact: Artifact) -> _Loaded:
        lib = Module.from_artifact(artifact)
        return self._session.load_module(lib) if self._session else lib

    def _baseline(self, task: Task, conditions: Conditions) -> _Baseline:
        if task.key not in self._baselines:
            host = self._session.cpu() if self._session else CPU
            if self._filler is None:  # Not zeros, for which Linux would map one shared page.
                self._filler = tensor(np.ones(filler_shape(conditions.footprint), np.float32), host)
            harness = Harness(task, conditions.dims, conditions.footprint)
            artifact, decisions = harness.build(task.start, self._target, self._opt_level)
            lib, moves = self._load(artifact), tuple(moves_from(decisions))
            feeds: dict[str, object] = {name: tensor(x, host) for name, x in harness.feeds.items()}
            feeds[FILLER] = self._filler
            self._baselines[task.key] = _Baseline(harness, lib, feeds, lib.run(feeds)[:-1], moves)
        return self._baselines[task.key]
