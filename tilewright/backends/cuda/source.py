"""The text of one CUDA function: its names, its nested blocks and its index expressions."""

import re
from collections import Counter
from collections.abc import Generator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Names, expr


def bare(text: str) -> str:
    """An expression without the parentheses around all of it."""
    depth = 0
    for position, character in enumerate(text):
        depth += (character == "(") - (character == ")")
        if depth == 0:
            return text[1:-1] if 0 < position == len(text) - 1 else text
    return text


@dataclass
class _Level:
    lines: list[str] = field(default_factory=list[str])
    atoms: dict[sym.Atom, str] = field(default_factory=dict[sym.Atom, str])


class Source:
    def __init__(self, index_type: str) -> None:
        self.index_type = index_type
        self.ranges: dict[str, Dim] = {}
        self._levels = [_Level()]
        self._names, self._counts = Names(), Counter[str]()
        self._variables: dict[str, tuple[int, str]] = {}

    @property
    def lines(self) -> list[str]:
        return self._levels[-1].lines

    def name(self, wanted: str) -> str:
        """A fresh C identifier for any text. It ends in `_` unless it cannot be a keyword."""
        stem = re.sub(r"[^A-Za-z0-9]+", "_", wanted).strip("_")[:40].lower()
        stem = stem if stem[:1].isalpha() else f"v{stem}"
        plain = re.fullmatch(r"out|(in|out|block|thread|lane|packed|sums|[a-z])[0-9_]*[0-9]", stem)
        return self._names.fresh(stem if plain else f"{stem}_", "_" * bool(plain))

    def temporary(self, letter: str) -> str:
        self._counts[letter] += 1
        return self.name(f"{letter}{self._counts[letter]}")

    def bind(self, variable: str, name: str) -> None:
        self._variables[variable] = len(self._levels) - 1, name

    @contextmanager
    def counter(self, variable: str, name: str, extent: Dim) -> Generator[None]:
        """Binds a loop's variable. A later loop may reuse it, so values from it are dropped."""
        self.bind(variable, name)
        self.ranges[variable] = extent
        yield
        del self.ranges[variable]
        level = self._levels[-1]
        level.atoms = {atom: x for atom, x in level.atoms.items() if variable not in atom.variables}

    @contextmanager
    def block(self, *head: str) -> Generator[None]:
        """Lines in braces. They are added at the end, so that hoisted values come before them."""
        self._levels.append(_Level())
        yield
        inner = self._levels.pop().lines
        self.lines.extend(
            [*head[:-1], f"{head[-1]} {{".lstrip(), *(f"  {line}" for line in inner), "}"]
        )

    def _atom(self, atom: sym.Atom) -> str:
        """A division, minimum or maximum becomes a variable, outside the loops it does not use."""
        if atom.kind == "var":
            return self._variables[atom.name][1]
        level = self._levels[max(self._variables[name][0] for name in atom.variables)]
        if atom not in level.atoms:
            a, b = map(self.index, atom.args)
            kind = self.index_type
            if atom.kind in ("min", "max"):
                text = f"tw_{atom.kind}<{kind}>({bare(a)}, {bare(b)})"
            else:
                b = b if isinstance(atom.args[1], int) else f"tw_max<{kind}>({bare(b)}, 1)"
                plain = f"{a} {'/' if atom.kind == 'floordiv' else '%'} {b}"
                floored = f"tw_floor{atom.kind[-3:]}<{kind}>({bare(a)}, {bare(b)})"
                text = plain if sym.bounds(atom.args[0])[0] >= 0 else floored
            level.atoms[atom] = self.temporary("x")
            level.lines.append(f"const {kind} {level.atoms[atom]} = {text};")
        return level.atoms[atom]

    def index(self, e: Dim) -> str:
        text, terms = "", sym.terms_of(sym.refold(e))
        for monomial, c in sorted(
            terms.items(), key=lambda term: (term[1] < 0, -abs(term[1]) * bool(term[0]), term[0])
        ):
            factors = [
                *map(self._atom, monomial),
                *([str(abs(c))] if abs(c) != 1 or not monomial else []),
            ]
            text += ((" - " if c < 0 else " + ") if text else "-" * (c < 0)) + " * ".join(factors)
        return f"({text})" if " " in text or text.startswith("-") else text or "0"

    def undecided(self, conditions: Sequence[Dim]) -> tuple[Dim, ...] | None:
        """`expr.undecided`, after splitting `min(a, b) >= 0` into `a >= 0` and `b >= 0`."""
        pending, split = list(conditions), list[Dim]()
        while pending:
            c = pending.pop(0)
            alone = (m[0] for m, k in sym.terms_of(c).items() if k == 1 and len(m) == 1)
            minimum = next((atom for atom in alone if atom.kind == "min"), None)
            if minimum is None:
                split.append(c)
            else:
                pending += [c - sym.from_terms({(minimum,): 1}) + arg for arg in minimum.args]
        return expr.undecided(split, self.ranges)

    def condition(self, conditions: Sequence[Dim]) -> str:
        def one(c: Dim) -> str:
            return " >= ".join(bare(self.index(side)) for side in sym.sides(c))

        left = self.undecided(conditions)
        return f"({' && '.join(map(one, left))})" if left else "false" if left is None else "true"
