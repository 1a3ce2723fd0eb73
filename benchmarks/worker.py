"""An object in a process of its own, which is frozen whenever it is not being called.

Thread pools spin after their work is done. Freezing lets each keep its best spin setting and still
take no time from the engine that is measured next.
"""

import ctypes
import multiprocessing
import os
import signal
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import Any, Self

_PR_SET_PDEATHSIG = 1


class Failure(Exception):
    """The worker raised an exception, died or took too long."""


class Worker:
    """Holds `create(*arguments)` in a fresh interpreter, which has `patience` seconds to answer."""

    def __init__(
        self, create: Callable[..., object], *arguments: object, patience: float | None = None
    ) -> None:
        self._patience = patience
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()
        try:
            self._request(create, arguments)
        except BaseException:
            self.close()
            raise

    @property
    def pid(self) -> int:
        return self._process.pid

    def call(self, method: str, *arguments: object) -> Any:
        return self._request(method, arguments)

    def _request(self, what: object, arguments: tuple[object, ...]) -> Any:
        if not self._process.is_alive():
            raise Failure(f"died with exit code {self._process.exitcode}")
        os.kill(self._process.pid, signal.SIGCONT)
        try:
            self._pipe.send((what, arguments))
            if not self._pipe.poll(self._patience):
                self.close()
                raise Failure(f"gave no answer in {self._patience} s")
            error, result = self._pipe.recv()
        except (EOFError, ConnectionError):
            self._process.join()
            raise Failure(f"died with exit code {self._process.exitcode}") from None
        os.kill(self._process.pid, signal.SIGSTOP)
        if error:
            raise Failure(error)
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self._pipe.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def die_with_parent() -> None:
    """A frozen process would never notice that its parent is gone."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _serve(pipe: Connection) -> None:
    die_with_parent()
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    held = None
    while True:
        what, arguments = pipe.recv()
        try:
            if held is None:
                held, result = what(*arguments), None
            else:
                result = getattr(held, what)(*arguments)
        except Exception as error:
            pipe.send((f"{type(error).__name__}: {error}", None))
        else:
            pipe.send((None, result))
