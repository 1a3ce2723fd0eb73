"""One run of the tuner, in the steps that docs/tuning.md lists under "How it works"."""

import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import median
from typing import Any, TypeAlias

from tilewright.compiler import tuning_log
from tilewright.compiler.tuning_log import Config, Record, Status
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.program.artifact import Artifact
from tilewright.target import Target
from tilewright.tools.tuning.bench import Conditions
from tilewright.tools.tuning.crew import Crew, Failure, Job
from tilewright.tools.tuning.results import KernelResult, Profile, Race, Trial, TuningResult
from tilewright.tools.tuning.search import FINALISTS, Experience, Proposal, Search
from tilewright.tools.tuning.tasks import Task

Progress: TypeAlias = Callable[[float, str], object]
"""Gets the share of the budget that is spent, and what is being done."""

# The fractions of the budget at which the search ends, and at which confirming and challenging end.
_SEARCHED, _CONFIRMED = 0.72, 0.9
_SEARCH_ROUNDS, _CONFIRM_ROUNDS, _RACE_ROUNDS = 3, 9, 15
# A candidate that takes over this many times the best's time gets no further round.
_HOPELESS = 1.05
# A candidate's time on its own can differ by this factor from its time inside the model.
_CLOSE = 1.1
# A winner's median time is below this fraction of the default's. It must also win eight of the nine
# rounds, which an equally fast candidate does once in 50 tries.
_WINNING = 0.985
_WHOLE_MODEL_TIMEOUTS = 10


@dataclass(frozen=True)
class Subject:
    """A model, as the tuner needs it."""

    target: Target
    tasks: Sequence[Task]
    baseline: Artifact
    compile: Callable[[Mapping[str, Config]], Artifact]
    feeds: Mapping[str, Array]
    dims: dict[str, int]


@dataclass
class _Kernel:
    task: Task
    share: float
    search: Search
    kept: list[Config]
    """The choices that earlier runs kept, which the log applies now."""
    spent: float = 0
    trials: int = 0
    winner: Trial | None = None
    losers: list[Trial] = field(default_factory=list[Trial])


def _winners(kernels: Sequence[_Kernel]) -> dict[str, Config]:
    return {x.task.key: x.winner.config for x in kernels if x.winner}


@dataclass
class Tuner:
    subject: Subject
    crew: Crew
    log: Path
    budget: float
    timeout: float
    progress: Progress
    started: float
    clock: Callable[[], float] = time.monotonic

    def run(self) -> TuningResult:
        subject, records = self.subject, tuning_log.read(self.log)
        self._failures, self._sample = 0, min(max(self.budget / 2000, 0.005), 0.25)
        self._report("profiling the model")
        profile = self._whole("profile", subject.baseline, subject.feeds, 3 * self._sample)
        if isinstance(profile, Failure):
            raise Error(f"cannot run the model to tune it: {profile.reason}")
        self._conditions = Conditions(subject.dims, profile.footprint, self._sample / 6)
        kernels = self._kernels(profile, records)
        self._search(kernels, rounds=0 if profile.simulated else _SEARCH_ROUNDS)
        race = None
        if not profile.simulated:
            self._confirm(kernels)
            self._challenge([x for x in kernels if x.winner])
            race = self._compare(kernels)
            self._write_verdicts(kernels)
        results = tuple(
            KernelResult(
                x.task.name,
                x.task.key,
                x.task.calls,
                x.share,
                x.trials,
                x.winner and x.winner.ratio,
                x.winner and x.winner.config,
                x.task.start,
            )
            for x in kernels
        )
        before = race and median(race.baseline)
        after = race and before and before * race.ratio
        return TuningResult(results, self._failures, before, after, profile.simulated)

    def _kernels(self, profile: Profile, records: Sequence[Record]) -> list[_Kernel]:
        """The kernels to tune, slowest first. Skips any that never ran or whose size needs data."""
        subject, experience, kernels = self.subject, Experience(), list[_Kernel]()
        machine = tuning_log.identity(subject.target)
        kept = tuning_log.winners(records, subject.target)
        for task in subject.tasks:
            if task.key in profile.seconds and set(task.symbols) <= subject.dims.keys():
                own = (task.key, machine, self._dims(task))
                history = [x for x in records if (x.kernel, x.target, x.dims) == own]
                search = Search(task.start, history, experience)
                share = profile.seconds[task.key] / profile.total
                kernels.append(_Kernel(task, share, search, kept.get(task.key, [])))
        return sorted(kernels, key=lambda kernel: -kernel.share)

    def _search(self, kernels: Sequence[_Kernel], rounds: int) -> None:
        """Tries candidates, giving each kernel time in proportion to its best time so far."""
        usual = 1e-3  # The seconds of the last batch.
        advanced = False  # However small the budget, each run takes the search a step further.
        while not (advanced and self._spent() > _SEARCHED):
            batch: list[tuple[_Kernel, Proposal]] = []
            open_, planned = list(kernels), dict.fromkeys(map(id, kernels), 1)
            while open_ and len(batch) < len(self.crew.workers):
                kernel = min(
                    open_,
                    key=lambda x: (x.spent + planned[id(x)] * usual) / x.share / x.search.best,
                )
                if proposal := kernel.search.propose():
                    batch.append((kernel, proposal))
                    planned[id(kernel)] += 1
                else:
                    open_.remove(kernel)
            if not batch:
                return
            gain = sum(x.share * (1 - x.search.best) for x in kernels)
            done = sum(x.trials for x in kernels)
            self._report(f"trial {done + 1}, {gain:.1%} found, {batch[0][0].task.name}")
            began = self.clock()
            trials = self._trials([(x, p.config) for x, p in batch], rounds, hopeless=_HOPELESS)
            usual = self.clock() - began
            advanced = advanced or any(proposal.move for _, proposal in batch)
            for (kernel, proposal), trial in zip(batch, trials):
                kernel.search.tell(proposal, trial)
                self._failures += bool(trial.failure)
                if trial.failure or proposal.config != kernel.task.start:
                    kernel.spent, kernel.trials = kernel.spent + usual, kernel.trials + 1
                    status = "failed" if trial.failure else "timed" if trial.ratios else "checked"
                    tuning_log.append(self.log, [self._record(kernel, trial, status)])

    def _confirm(self, kernels: Sequence[_Kernel]) -> None:
        """Measures each kernel's best candidates again, since the best of many is partly luck.

        Choices that an earlier run kept are always measured, or they would stay applied unchecked.
        """
        ranked = sorted(kernels, key=lambda x: x.share * (x.search.best - 1))
        due = [(x, config) for x in ranked for config in x.kept]
        required = len(due) or 1
        for place in range(FINALISTS):
            finalists = ((x, c) for x in ranked for c in x.search.finalists()[place : place + 1])
            due += [(x, config) for x, config in finalists if config not in x.kept]
        done = 0
        while due[done:] and (done < required or self._spent() < _CONFIRMED):
            batch = due[done : done + len(self.crew.workers)]
            done += len(batch)
            self._report(f"confirming {batch[0][0].task.name}")
            for (kernel, config), trial in zip(batch, self._trials(batch, _CONFIRM_ROUNDS, None)):
                trial = replace(trial, config=config)
                ratio, lost = trial.ratio or math.inf, sum(x >= 1 for x in trial.ratios)
                wins = ratio < 1 if config in kernel.kept else ratio < _WINNING and lost <= 1
                if wins and not (kernel.winner and ratio >= (kernel.winner.ratio or 1)):
                    self._demote(kernel, "another was faster")
                    kernel.winner = trial
                else:
                    note = "another was faster" if wins else "it did not win again"
                    kernel.losers.append(replace(trial, failure=trial.failure or note))

    def _challenge(self, kernels: Sequence[_Kernel]) -> None:
        """Tries the runners-up inside the model, where candidates that tie alone can differ.

        Each race of the whole model tries one challenger for every kernel at once.
        """
        queues = [
            [config for config in x.search.ranked(_CLOSE)[FINALISTS:] if config not in x.kept]
            for x in kernels
        ]
        for configs in itertools.zip_longest(*queues):
            if self._spent() >= _CONFIRMED:
                return
            self._report("trying runners-up in the model")
            challengers = {x.task.key: c for x, c in zip(kernels, configs) if c is not None}
            holders = _winners(kernels)
            race = self._race(self.subject.compile(holders), holders | challengers, rounds=0)
            for kernel in kernels:
                key, holder = kernel.task.key, kernel.winner
                if holder and key in challengers and race.kernels.get(key, 1) < _WINNING:
                    self._demote(kernel, "another was faster in the model")
                    ratios = tuple(x * race.kernels[key] for x in holder.ratios)
                    kernel.winner = Trial(challengers[key], ratios)

    def _compare(self, kernels: Sequence[_Kernel]) -> Race | None:
        """Drop the winners that lose inside the model, and then all unless the model gains."""
        for last in (False, True):
            if not (winners := _winners(kernels)):
                return None
            self._report("comparing the whole model")
            race = self._race(self.subject.baseline, winners, _RACE_ROUNDS)
            slower = [x for x in kernels if x.winner and race.kernels.get(x.task.key, 0) > 1]
            if slower and not last:
                for kernel in slower:
                    self._demote(kernel, "it lost in the model", race.kernels[kernel.task.key])
            elif not race.failure and race.ratio < 1:
                return race
            else:
                self._failures += bool(race.failure)
                for kernel in kernels:
                    self._demote(kernel, race.failure or "the model was no faster")
        return None

    def _write_verdicts(self, kernels: Sequence[_Kernel]) -> None:
        """Marks what is kept or dropped. This comes last, so a killed run applies nothing new."""
        records = [self._record(x, trial, "dropped") for x in kernels for trial in x.losers]
        records += [self._record(x, x.winner, "kept") for x in kernels if x.winner]
        tuning_log.append(self.log, records)

    @staticmethod
    def _demote(kernel: _Kernel, reason: str, ratio: float | None = None) -> None:
        if trial := kernel.winner:
            ratios = (ratio,) if ratio else trial.ratios
            kernel.losers.append(replace(trial, failure=reason, ratios=ratios))
            kernel.winner = None

    def _trials(
        self, batch: Sequence[tuple[_Kernel, Config]], rounds: int, hopeless: float | None
    ) -> list[Trial]:
        def job(kernel: _Kernel, config: Config) -> Job:
            cutoff = kernel.search.best * hopeless if hopeless else math.inf
            count = 0 if config == kernel.task.start else rounds
            arguments = kernel.task, config, self._conditions, count, cutoff
            return Job("trial", arguments, self.timeout)

        results = self.crew.run([job(*pair) for pair in batch])
        return [
            Trial(config, failure=x.reason) if isinstance(x, Failure) else x
            for (_, config), x in zip(batch, results)
        ]

    def _race(self, old: Artifact, new: Mapping[str, Config], rounds: int) -> Race:
        both = old, self.subject.compile(new)
        race: Race | Failure = self._whole("race", both, self.subject.feeds, self._sample, rounds)
        return Race(failure=race.reason) if isinstance(race, Failure) else race

    def _whole(self, method: str, *arguments: object) -> Any:
        timeout = _WHOLE_MODEL_TIMEOUTS * max(self.timeout, 60)
        return self.crew.run([Job(method, arguments, timeout)])[0]

    def _record(self, kernel: _Kernel, trial: Trial, status: Status) -> Record:
        task, machine = kernel.task, tuning_log.identity(self.subject.target)
        measured = trial.ratio, trial.seconds
        described = task.name, self._dims(task), trial.failure
        return Record(task.key, machine, trial.config, status, *measured, *described)

    def _dims(self, task: Task) -> dict[str, int]:
        return {name: self.subject.dims[name] for name in task.symbols}

    def _spent(self) -> float:
        return (self.clock() - self.started) / self.budget

    def _report(self, text: str) -> None:
        self.progress(min(self._spent(), 1), text)
