"""Symbolic integers against plain Python integers, on seeded random expressions."""

import itertools
import math
import operator
import random
from collections.abc import Callable, Iterator

import pytest
from xdsl.context import Context
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim, Ranges

Point = dict[str, int]
Meaning = Callable[[Point], int]

n, m, i, j, v = map(sym.var, ("n", "m", "%i", "%j", "?v"))
RANGES: list[Ranges] = [
    {"%i": 5, "%j": 4},
    {"%i": n, "%j": 3},
    {"%i": sym.ceildiv(n, 4), "%j": sym.minimum(4, n - i * 4)},
    {"%i": n * m, "%j": i + 1},
]
_PYTHON = {"floordiv": operator.floordiv, "mod": operator.mod, "min": min, "max": max}


def value(e: Dim, point: Point) -> int:
    """Evaluates without `substitute`, which is under test."""

    def atom(a: sym.Atom) -> int:
        if a.kind == "var":
            return point[a.name]
        return _PYTHON[a.kind](*(value(arg, point) for arg in a.args))

    return sum(c * math.prod(map(atom, term)) for term, c in sym.terms_of(e).items())


def points(ranges: Ranges, rng: random.Random) -> Iterator[Point]:
    """Corners of the loop ranges and points between them."""
    for _ in range(25):
        point = {"n": rng.choice([0, 1, 2, 3, 4, 7, 8, 13]), "m": rng.randrange(4)}
        point["?v"] = rng.randint(-9, 9)
        for name, extent in ranges.items():
            if (count := value(extent, point)) <= 0:
                break
            point[name] = rng.choice([0, count - 1, rng.randrange(count)])
        else:
            yield point


def expression(rng: random.Random, ranges: Ranges, depth: int) -> tuple[Dim, Meaning]:
    """An expression, simplified as it is built, and what it meant before any of that."""
    if depth == 0 or rng.random() < 0.15:
        leaf = rng.choice([n, m, i, i, j, j, v, rng.randint(-4, 9)])
        return leaf, lambda p: value(leaf, p)
    (a, f), (b, g) = (expression(rng, ranges, depth - 1) for _ in range(2))
    k = rng.choice([2, 3, 4, 4, 6, 8, -2])
    d = rng.choice([k, k, abs(k), m + 1, n + 2, (m + 1) * 2])
    choices: list[Callable[[], tuple[Dim, Meaning]]] = [
        lambda: (a + b, lambda p: f(p) + g(p)),
        lambda: (a - b, lambda p: f(p) - g(p)),
        lambda: (a * k + b, lambda p: f(p) * k + g(p)),
        lambda: (a * d + b, lambda p: f(p) * value(d, p) + g(p)),
        lambda: (a * b, lambda p: f(p) * g(p)),
        lambda: (a // d, lambda p: f(p) // value(d, p)),
        lambda: (a % d, lambda p: f(p) % value(d, p)),
        lambda: (sym.floordiv(a, d, ranges), lambda p: f(p) // value(d, p)),
        lambda: (sym.minimum(a, b, ranges), lambda p: min(f(p), g(p))),
        lambda: (sym.maximum(a, b, ranges), lambda p: max(f(p), g(p))),
        lambda: (sym.at_least(a, b), lambda p: int(f(p) >= g(p))),
    ]
    return rng.choice(choices)()


def parse(text: str) -> Dim:
    return sym.parse_dim(Parser(Context(), text))


@pytest.mark.parametrize("seed", range(len(RANGES)))
def test_simplifications_bounds_and_proofs_hold(seed: int) -> None:
    rng, ranges, proved = random.Random(seed), RANGES[seed % len(RANGES)], 0
    for _ in range(120):
        e, meaning = expression(rng, ranges, 3)
        low, high = sym.bounds(e, ranges)
        forms = [e, sym.refold(e), sym.substitute(e, {"%i": i, "%j": j}, ranges), parse(str(e))]
        wanted = []
        for point in points(ranges, rng):
            wanted.append(want := meaning(point))
            assert [value(form, point) for form in forms] == [want] * len(forms), (e, point)
            assert low <= want <= high, (e, point)
            assert sym.substitute(e, point) == want, (e, point)
        # Claims that are false by just one are those that a sloppy proof would let through.
        assert not sym.nonnegative(e - min(wanted) - 1, ranges), e
        assert not sym.nonnegative(max(wanted) - 1 - e, ranges), e
        proved += sym.nonnegative(e - min(wanted), ranges)
    assert proved > 25


@pytest.mark.parametrize("seed", range(2))
def test_text_parses_back_to_the_same_expression(seed: int) -> None:
    rng = random.Random(seed)
    for _ in range(200):
        e, _ = expression(rng, {}, 3)
        assert parse(str(e)) == e


@pytest.mark.parametrize(
    "name",
    ["a b", "past + 1", "mod", "min", "at", "7", "é", 'q"\\', "a\nb", "a\x01\r", "true", "x.y"],
)
def test_any_name_survives_printing(name: str) -> None:
    assert parse(str(sym.var(name) * 2 + 1)) == sym.var(name) * 2 + 1


@pytest.mark.parametrize("text", ["n +", "(n", "min(n)", "n floordiv 0", "n mod (m - m)", "*"])
def test_bad_text_is_refused(text: str) -> None:
    with pytest.raises(ParseError):
        parse(text)


def test_bounds_see_a_variable_cancel_across_a_maximum():
    n = sym.var("n")
    assert sym.bounds(n - sym.maximum(n - 3, 0)) == (0, 3)
    assert sym.bounds(sym.maximum(n - 1, 0) - sym.maximum(n - 3, 0))[1] == 2


def test_strides_are_exact() -> None:
    rng = random.Random(0)
    for _ in range(300):
        e, _ = expression(rng, {}, 2)
        step = sym.stride(e, "%i")
        for point in points(RANGES[0], rng) if step is not None else ():
            following = point | {"%i": point["%i"] + 1}
            assert value(e, following) - value(e, point) == value(step, point)


@pytest.mark.parametrize("divisor", [2, -3, m, m + 1, n * 2])
def test_exact_quotients(divisor: Dim) -> None:
    rng = random.Random(0)
    for _ in range(100):
        a, b, c, d = (rng.randint(-4, 9) for _ in range(4))
        quotient = a * i * n + b * sym.minimum(n, j) + c * v + d
        assert sym.exact_quotient(quotient * divisor, divisor) == quotient
        assert sym.exact_quotient(quotient * divisor + 1, divisor) is None
        assert sym.exact_quotient(quotient * divisor + j, divisor) is None
        assert sym.exact_quotient(quotient, 0) is None


def test_what_schedules_rely_on_is_proved() -> None:
    tiles = RANGES[2]
    assert sym.nonnegative(n - 1 - (i * 4 + j), tiles)
    assert sym.floordiv(i * 4 + j, 4, tiles) == i
    assert (i * m + j) % m == j % m
    assert n // 4 * 4 + n % 4 == n
    assert n // 2 // 3 == n // 6
    assert sym.minimum(n + m, n) == n
    assert str(n - n // 4 * 4) == "(n mod 4)"


SHAPES: list[list[Dim]] = [
    [n, m, 12], [n * m, 12], [n, m, 3, 4], [n * m * 12], [1, n, 1, m * 2, 6], [4, 3, m, n],
    [m, n, 12, 1],
]  # fmt: skip


@pytest.mark.parametrize(("shape", "other"), list(itertools.permutations(SHAPES, 2)), ids=str)
def test_reindex_finds_the_same_element(shape: list[Dim], other: list[Dim]) -> None:
    ranges = {f"%i{axis}": dim for axis, dim in enumerate(shape)}
    moved = sym.reindex(list(map(sym.var, ranges)), shape, other, ranges)
    for sizes in ({"n": 2, "m": 3}, {"n": 1, "m": 2}):
        here, there = (
            itertools.product(*(range(value(dim, sizes)) for dim in dims))
            for dims in (shape, other)
        )
        for index, want in zip(here, there, strict=True):
            assert tuple(value(e, sizes | dict(zip(ranges, index))) for e in moved) == want
