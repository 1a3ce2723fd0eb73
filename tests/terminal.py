"""A pseudo-terminal in place of standard error."""

import os
import pty
import re
import select
import sys
from contextlib import contextmanager


class Terminal:
    def __init__(self, descriptor):
        self._descriptor, self.received = descriptor, ""

    def read(self, seconds):
        """Whether anything came."""
        try:
            ready, _, _ = select.select([self._descriptor], [], [], seconds)
            data = os.read(self._descriptor, 1 << 16) if ready else b""
        except OSError:  # How a terminal says that its other end is closed.
            return False
        self.received += data.decode()
        return bool(data)

    def wait_for(self, pattern):
        while not re.search(pattern, self.received):
            assert self.read(30), self.received

    def screen(self):
        """The lines that a person sees now."""
        text = re.sub(r"\x1b\[\?7[lh]", "", self.received)
        return [line.rpartition("\r\x1b[K")[2] for line in text.split("\r\n")]


@contextmanager
def on_a_terminal(monkeypatch):
    ours, theirs = pty.openpty()
    terminal = Terminal(ours)
    with open(theirs, "w", buffering=1) as stream, monkeypatch.context() as patch:
        patch.setenv("TERM", "xterm")
        patch.setattr(sys, "stderr", stream)
        yield terminal
    while terminal.read(30):
        pass
    os.close(ours)
