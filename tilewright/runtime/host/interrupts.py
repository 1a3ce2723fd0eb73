"""Lets Ctrl-C, or a request from another thread, stop a model's loop between two iterations.

Python runs a signal's handler only on the main thread, and only while that runs Python code.
"""

import ctypes
import signal
import threading
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType

from tilewright.runtime.native import abi
from tilewright.runtime.program import program as vm

_CHECK = ContextVar[Callable[[], None] | None]("check", default=None)


@contextmanager
def stopped_by(check: Callable[[], None]) -> Generator[None]:
    """Has the loops that run inside the block call `check`, which stops them by raising."""
    token = _CHECK.set(check)
    try:
        yield
    finally:
        _CHECK.reset(token)


def may_be_stopped() -> bool:
    return _CHECK.get() is not None or on_main_thread()


def _check() -> None:
    if check := _CHECK.get():
        check()


def has_loop(function: vm.Function) -> bool:
    return any(isinstance(step, vm.While) for step in vm.walk(function.body))


def on_main_thread() -> bool:
    return threading.get_ident() == threading.main_thread().ident


class SignalPoll:
    """A `Context.should_stop` that says yes if a signal's handler or `stopped_by` raises."""

    def __init__(self) -> None:
        self.raised: BaseException | None = None
        # ctypes discards exceptions from a callback, so the callback must catch them. A plain
        # function could be interrupted before its `try`, but a generator resumes inside the `try`.
        answers = self._answers()
        next(answers)
        self._callback = abi.ShouldStop(answers.__next__)
        self.address = ctypes.cast(self._callback, ctypes.c_void_p).value

    def _answers(self) -> Iterator[bool]:
        try:
            yield False
            while True:
                ctypes.pythonapi.PyErr_CheckSignals()
                _check()
                yield False
        except GeneratorExit:
            return
        except BaseException as error:
            self.raised = error
        yield True


@contextmanager
def postponing_ctrl_c() -> Generator[Callable[[], None]]:
    """Holds Ctrl-C back until the yielded function is called, or the block ends.

    It does the same for a timeout or a request to terminate, whose handlers often raise too.
    """
    signals = (signal.SIGINT, signal.SIGALRM, signal.SIGTERM) if on_main_thread() else ()
    handlers = {int(x): found for x in signals if callable(found := signal.getsignal(x))}
    pending: list[tuple[int, FrameType | None]] = []

    def deliver() -> None:
        while pending:
            number, frame = pending.pop(0)
            handlers[number](number, frame)

    def before_turn() -> None:
        deliver()
        _check()

    try:
        for number in handlers:
            signal.signal(number, lambda caught, frame: pending.append((caught, frame)))
        yield before_turn
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    deliver()
