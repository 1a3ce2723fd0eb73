"""What the backend concludes from the loops around some code."""

import itertools

from tests.guard_pages import guarded
from tests.models import check, make_model, node, normal
from tilewright.backends.llvm.facts import Facts
from tilewright.dialects import symbolic as sym

N, TILE, TASK = sym.var("n"), sym.var("%i"), sym.var("%j")
WIDTH = (N + 3) // 4
FACTS = [
    WIDTH // 8 - 1 - TILE,
    sym.minimum(WIDTH - 8 * TASK, 8) // 8 - 1 - TILE,
    WIDTH % 8 - 1 - TILE,
]
CONDITIONS = [
    width - used + shift
    for width in (WIDTH, N, WIDTH % 8, WIDTH // 8)
    for used in (TILE, 8 * TILE, 8 * TILE + 8 * TASK)
    for shift in range(-10, 2)
]


def test_a_whole_tile_lies_inside_its_row():
    facts = Facts().including(FACTS[:1])
    assert facts.imply(WIDTH - 8 * TILE - 8)
    assert not facts.imply(WIDTH - 8 * TILE - 9)
    assert Facts().including(FACTS[1:2]).imply(WIDTH - 8 * TILE - 8 * TASK - 8)


def test_what_is_implied_holds_wherever_the_fact_does():
    points = [
        {"n": n, "%i": i, "%j": j} for n, i, j in itertools.product(range(70), range(3), range(2))
    ]
    for fact in FACTS:
        implied = list(filter(Facts().including([fact]).imply, CONDITIONS))
        assert implied
        for point in (x for x in points if sym.substitute(fact, x) >= 0):
            assert all(sym.substitute(x, point) >= 0 for x in implied)


def test_windows_read_nothing_past_a_row_of_open_width():
    nodes = [
        node("Conv", "x w", "a", group=48, pads=[1] * 4, strides=[1, 2]),
        node("Conv", "a w", "b", group=48, pads=[1] * 4),
        node("MaxPool", "b", "y", kernel_shape=[2, 2], pads=[0, 0, 1, 1]),
    ]
    model = make_model(nodes, {"x": ("n", 48, 3, "width")}, {"w": normal(48, 1, 3, 3)})
    widths = (1, 14, 15, 16, 17, 32, 33)
    check(model, *({"x": guarded(normal(2, 48, 3, n))} for n in widths), opt_levels=[3])
