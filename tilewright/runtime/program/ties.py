"""The names of weights, and the ties between those that must be replaced together."""

import re
from collections import defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field

from tilewright.runtime.program.program import WeightInfo


def weight_keys(infos: Sequence[WeightInfo]) -> list[str]:
    """What users call each weight: `NAME`, or `NAME@FINGERPRINT` if it fits only this code.

    As part of the name, the fingerprint survives any file or dictionary that holds the weight.
    """
    keys: dict[str, None] = {}
    for index, info in enumerate(infos):
        key = f"{info.name}@{info.layout}" if info.layout else info.name
        keys[f"{key}#{index}" if key in keys else key] = None
    return list(keys)


def source_of(key: str) -> str:
    """The model's name for a weight. The compiler makes `SOURCE.DIGEST@FINGERPRINT` of it."""
    return re.sub(r"(\.[0-9a-f]{12})?(@[0-9a-f]+)?$", "", key)


@dataclass
class Tie:
    """The indices of weights made from one source, and which of them the user has replaced."""

    members: frozenset[int]
    given: set[int] = field(default_factory=set[int])
    changed: set[int] = field(default_factory=set[int])

    def record(self, given: Set[int], changed: Set[int]) -> None:
        self.given |= self.members & given
        self.changed |= self.members & changed
        if self.given >= self.members:
            self.reset()

    def reset(self) -> None:
        self.given, self.changed = set(), set()


def find_ties(infos: Sequence[WeightInfo]) -> list[Tie]:
    """Group by fingerprint, and by name for 0.1.0's libraries and for IR that was text."""
    groups = defaultdict[tuple[str, str], set[int]](set)
    for index, info in enumerate(infos):
        if info.layout:
            groups["fingerprint", info.layout].add(index)
        if (source := source_of(info.name)) != "constant":  # The name of any unnamed weight.
            groups["name", source].add(index)
    return [Tie(x) for x in dict.fromkeys(map(frozenset, groups.values())) if len(x) > 1]
