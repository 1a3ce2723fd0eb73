"""Chooses which of a kernel's candidates to measure next, by best-first search from the default.

A ratio here is a candidate's time divided by the default's, so lower is better.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from tilewright.compiler.tuning_log import Config, Record, config_key
from tilewright.tools.tuning.results import Move, Trial

# How far to believe the cost model: if it predicts a gain of 10%, expect about 6%.
_TRUST = 0.6
_PROMISING = 0.99  # Only a candidate with a lower ratio than this can be a finalist.
FINALISTS = 2


class Experience:
    """Learns how far the cost model is off for each kind of move, over all the kernels so far."""

    def __init__(self) -> None:
        self._misses: dict[str, list[float]] = defaultdict(list)

    def learn(self, move: Move, ratio: float) -> None:
        miss = math.log(ratio) - _TRUST * math.log(move.estimate)
        # Clamped, so that one very slow result does not rule out that move for every kernel.
        self._misses[move.change].append(max(-0.1, min(miss, 0.1)))

    def expect(self, move: Move) -> float:
        """The logarithm of the factor by which a move is expected to change its parent's time."""
        misses = self._misses[move.change]
        return _TRUST * math.log(move.estimate) + sum(misses) / (len(misses) + 2)


@dataclass(frozen=True)
class Proposal:
    config: Config
    parent: str | None = None
    move: Move | None = None


class Search:
    def __init__(self, start: Config, history: Iterable[Record], experience: Experience) -> None:
        self._start, self._experience = config_key(start), experience
        self._ratios = {self._start: 1.0}
        self._configs = {self._start: start}
        self._frontier: list[Proposal] = []
        for record in sorted(history, key=lambda record: record.time):
            self._note(record.choices, record.ratio)
        # A candidate's moves are found by building it, so the log's best are built again first.
        self._first = [Proposal(config) for config in (start, *self.finalists())]

    @property
    def best(self) -> float:
        return min(self._ratios.values())

    def finalists(self) -> list[Config]:
        return self.ranked()[:FINALISTS]

    def ranked(self, within: float = math.inf) -> list[Config]:
        """The candidates that beat the default and are within that factor of the best, in order."""
        limit = min(_PROMISING, self.best * within)
        keys = sorted(self._ratios, key=self._ratios.__getitem__)
        return [self._configs[key] for key in keys if self._ratios[key] < limit]

    def propose(self) -> Proposal | None:
        """The next candidate, or `None` if there is none until `tell` brings more moves."""
        if self._first:
            return self._first.pop(0)
        self._frontier.sort(key=self._expected, reverse=True)
        while self._frontier:
            proposal = self._frontier.pop()
            wanted = proposal.config.items()
            if not any(all(x.get(a, ...) == b for a, b in wanted) for x in self._configs.values()):
                self._configs[config_key(proposal.config)] = proposal.config
                return proposal
        return None

    def tell(self, proposal: Proposal, trial: Trial) -> None:
        key = self._note(trial.config, trial.ratio)
        if trial.ratio and proposal.move and proposal.parent in self._ratios:
            self._experience.learn(proposal.move, trial.ratio / self._ratios[proposal.parent])
        self._frontier += [Proposal(move.config, key, move) for move in trial.moves]

    def _note(self, config: Config, ratio: float | None) -> str:
        self._configs[key := config_key(config)] = config
        if key != self._start:
            self._ratios.pop(key, None)
            self._ratios.update({key: ratio} if ratio else {})
        return key

    def _expected(self, proposal: Proposal) -> float:
        assert proposal.parent is not None
        assert proposal.move is not None
        parent = self._ratios.get(proposal.parent, 1.0)
        return math.log(parent) + self._experience.expect(proposal.move)
