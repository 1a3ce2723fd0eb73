"""How work is cut into tasks, so that one build suits a team of any size.

Algorithms, register tiles and the weights' layout are fixed at compile time, whatever the number
of cores. Only the size of a task is computed at run time, from `NUM_THREADS`. A task is always a
whole number of tiles, so every element is computed by the same instructions on any team.
"""

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import NUM_THREADS

SMALL_TEAM, LARGE_TEAM = 2, 64
"""The cost models predict times on the small team, and prefer what also occupies the large one."""
# A schedule may be 1% slower on the small team if that saves the large one a fifth of its time.
_LARGE_TEAM_WEIGHT = 0.05
# With so many tasks for each thread, the last ones leave few threads idle.
_TASKS_PER_THREAD = 8

PLENTY_OF_TASKS = 4 * LARGE_TEAM
"""With this many, of equal size, four fifths of the large team's time is work."""


def on_small_team(e: Dim) -> Dim:
    return sym.substitute(e, dict.fromkeys(NUM_THREADS.variables, SMALL_TEAM))


def idleness_penalty(tasks: int) -> float:
    """The factor by which to raise the cost of a schedule that can make only so many tasks."""
    slowdown = sym.ceildiv(tasks, LARGE_TEAM) * LARGE_TEAM / tasks
    return 1 + _LARGE_TEAM_WEIGHT * (slowdown - 1)


def tiles_in_a_small_task(tiles: Dim, runs: Dim, most: int) -> Dim:
    """How many of a run of `tiles` a task takes, so that `runs` runs give each thread several.

    Larger tasks reuse more data, so a small team gets fewer: two for each of two threads.
    """
    wanted = NUM_THREADS * sym.minimum(NUM_THREADS, _TASKS_PER_THREAD)
    return sym.clamp(tiles * runs // wanted, 1, most)


def tiles_in_a_large_task(tiles: Dim, most: int) -> Dim:
    """How many tiles a task takes, so that all threads get the same, least number of tasks."""
    rounds = sym.ceildiv(tiles, NUM_THREADS * most)
    return sym.clamp(sym.ceildiv(tiles, NUM_THREADS * rounds), 1, most)


def tiles_in_a_group(tiles: Dim, least: int, most: int) -> Dim:
    """The height that gives each thread rows of its own, or all `tiles` if they are too few.

    A thread that keeps to its rows from kernel to kernel reads nothing that another one wrote.
    But it reads all the weights, and it takes `least` tiles to hide the time of that.
    """
    groups = NUM_THREADS * sym.ceildiv(tiles, NUM_THREADS * most)
    groups = sym.maximum(groups * sym.at_least(tiles, NUM_THREADS * least), 1)
    return sym.maximum(sym.ceildiv(tiles, groups), max(1, min(least, sym.smallest(tiles))))


def rows_in_a_band(rows: Dim, images: Dim) -> Dim:
    """The height of a task that computes some rows twice at its ends, so that fewer are better.

    Each thread gets one task, or whole images, if that comes out even. Otherwise it gets several.
    """
    is_uneven = sym.minimum((NUM_THREADS % images) * (images % NUM_THREADS), 1)
    each = sym.select(is_uneven, sym.minimum(images, _TASKS_PER_THREAD), 1)
    return sym.clamp(sym.ceildiv(rows, sym.ceildiv(NUM_THREADS * each, images)), 1, rows)
