"""Progress on standard error, which shows only on a terminal and leaves nothing behind."""

import sys
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

from tilewright.cli.report import printable

_REDRAW_SECONDS = 0.25


def _display(*, counted: bool) -> Progress:
    label = TextColumn("{task.description}", markup=False)
    return Progress(
        *((label, BarColumn()) if counted else (SpinnerColumn(), label)),
        TimeElapsedColumn(),
        # Older versions of rich print an empty line even for a display that is disabled.
        console=Console(stderr=True, quiet=not sys.stderr.isatty()),
        auto_refresh=not counted,
        refresh_per_second=1 / _REDRAW_SECONDS,
        transient=True,
        redirect_stdout=False,
        disable=not sys.stderr.isatty(),
    )


@contextmanager
def working(label: str) -> Generator[Callable[[str], None]]:
    """A spinner. Yields a function that changes its label."""
    with _display(counted=False) as progress:
        task = progress.add_task(printable(label), total=None)
        yield lambda text: progress.update(task, description=printable(text))


@contextmanager
def measuring(label: str) -> Generator[Callable[..., None]]:
    """A progress bar. Yields `show(done, total, label)`, whose label is optional.

    Only `show` redraws the bar, since a background thread would disturb the measurement.
    """
    with _display(counted=True) as progress:
        task, due = progress.add_task(printable(label)), 0.0

        def show(done: float, total: float, text: str = label) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + _REDRAW_SECONDS
                progress.update(
                    task,
                    completed=done,
                    total=total or 1,
                    description=printable(text),
                    refresh=True,
                )

        yield show
