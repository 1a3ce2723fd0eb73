"""Says how far long work has come: through `logging`, and on a terminal in one passing line.

Open a task with `working`. Code at any depth below it may call `step` and `count`, which do
nothing outside a task. They belong on the thread that opened it.
"""

import logging
import os
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field

LOG = logging.getLogger(__name__)

_MOMENT_SECONDS = 1.0
"""Work that ends sooner is never shown."""
_REDRAW_SECONDS = 0.25
_LOG_SECONDS = 5.0
_BAR_COLUMNS = 20
_ERASE = "\r\x1b[K"
_UNWRAPPED = "\x1b[?7l{}\x1b[?7h"  # A line that wrapped could not be erased.


def printable(text: str) -> str:
    """Escapes control characters, so that a name in a model cannot control the terminal."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


@dataclass(eq=False)
class _Task:
    label: str
    step: str = ""
    count: str = ""
    start: float = field(default_factory=time.monotonic)
    logged: float = field(default_factory=time.monotonic)

    def __str__(self) -> str:
        state = ", ".join(filter(None, (self.step, self.count)))
        seconds = time.monotonic() - self.start
        return printable(f"{self.label}{state and ': '}{state} ({seconds:.0f} s)")


class _Line:
    """The terminal's line, which the tasks of all threads share."""

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)  # The line and its lock are the parent's.

    def _reset(self) -> None:
        self._lock = threading.RLock()
        self._tasks: dict[_Task, int] = {}
        """Each task that is shown, and the file descriptor of its terminal."""
        self._hiders: set[object] = set()
        self._drawn_on: int | None = None

    def show(self, task: _Task, terminal: int) -> None:
        with self._lock:
            self._tasks[task] = terminal
            self._draw()

    def remove(self, task: _Task) -> None:
        with self._lock:
            self._tasks.pop(task, None)
            self._draw()

    @contextmanager
    def hidden(self) -> Generator[None]:
        """Takes the line away for a while, so that other output does not run into it."""
        hider = object()
        try:
            with self._lock:
                self._hiders.add(hider)
                self._draw()
            yield
        finally:
            with self._lock:
                self._hiders.discard(hider)
                self._draw()

    def _draw(self) -> None:
        # `os.write` takes no lock of `sys.stderr`, which a forked child could inherit held.
        with suppress(OSError):  # The terminal is gone, and the work goes on.
            if self._tasks and not self._hiders:
                self._drawn_on = next(iter(self._tasks.values()))
                text = _UNWRAPPED.format(" | ".join(map(str, self._tasks)))
                os.write(self._drawn_on, (_ERASE + text).encode())
            elif self._drawn_on is not None:
                terminal, self._drawn_on = self._drawn_on, None
                os.write(terminal, _ERASE.encode())


_LINE = _Line()
_TASK = ContextVar[_Task | None]("task", default=None)

hidden = _LINE.hidden


def _terminal() -> int | None:
    """The file descriptor of standard error, if progress is to be shown there."""
    setting = os.environ.get("TILEWRIGHT_PROGRESS", "").strip().lower()
    if setting in ("off", "0") or os.environ.get("TERM") == "dumb":
        return None
    try:
        return sys.stderr.fileno() if sys.stderr.isatty() else None
    except (AttributeError, OSError, ValueError):  # It is `None`, closed, or not a file.
        return None


def _log(message: str, *args: object) -> None:
    if LOG.isEnabledFor(logging.INFO):
        with hidden():
            LOG.info(message, *args)


@contextmanager
def _current(task: _Task) -> Generator[None]:
    token = _TASK.set(task)
    try:
        yield
    finally:
        _TASK.reset(token)
        _LINE.remove(task)


@contextmanager
def _redrawn(task: _Task) -> Generator[None]:
    """Shows a task from another thread, since its own may be inside one long call."""
    if (terminal := _terminal()) is None:
        yield
        return
    running = threading.Lock()  # Setting an `Event` could block in a forked child.

    def redraw() -> None:
        wait = _MOMENT_SECONDS
        while not running.acquire(timeout=wait):
            _LINE.show(task, terminal)
            wait = _REDRAW_SECONDS
        _LINE.remove(task)  # In case Ctrl-C kept the task's own thread from waiting for this one.

    thread = threading.Thread(target=redraw, name="tilewright-progress", daemon=True)
    try:
        with running:
            with suppress(RuntimeError):  # No thread can start, as when Python is shutting down.
                thread.start()
            yield
    finally:
        if thread.is_alive():
            thread.join()


@contextmanager
def working(label: str) -> Generator[Callable[[str], None]]:
    """A task, such as "compiling model.onnx". Yields a function that changes its label.

    Inside another task, its steps are reported as that one's.
    """
    if _TASK.get():
        yield lambda _: None
        return
    task = _Task(label)
    _log("%s", printable(label))
    with _current(task), _redrawn(task):
        yield lambda text: setattr(task, "label", text)
    _log("finished %s in %.1f s", printable(label), time.monotonic() - task.start)


def step(name: str) -> None:
    """Says what the current task does from now on."""
    if task := _TASK.get():
        task.step, task.count = name, ""
        _log_at_times(task)


def count(done: int, total: int, things: str = "kernels") -> None:
    """Says how much of the current step is done. It is cheap enough to call for every item."""
    if task := _TASK.get():
        task.count = f"{done} of {total} {things}"
        _log_at_times(task)


def _log_at_times(task: _Task) -> None:
    if (now := time.monotonic()) >= task.logged + _LOG_SECONDS:
        task.logged = now
        _log("%s", str(task))


@contextmanager
def measuring(label: str) -> Generator[Callable[..., None]]:
    """A task with a bar. Yields `show(done, total, label)`, whose label is optional.

    Only `show` redraws the bar, since a background thread would disturb the measurement.
    """
    task, terminal, due = _Task(label), _terminal(), 0.0

    def show(done: float, total: float, text: str = label) -> None:
        nonlocal due
        if terminal is not None and (now := time.monotonic()) >= due:
            due = now + _REDRAW_SECONDS
            bar = "#" * round(_BAR_COLUMNS * min(done / (total or 1), 1))
            task.label, task.step, task.count = f"[{bar:{_BAR_COLUMNS}}] {text}", "", ""
            _LINE.show(task, terminal)

    with _current(task):
        show(0, 1)
        yield show
