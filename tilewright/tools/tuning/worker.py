"""A worker's process: it answers its parent's calls of a `Bench`, and does not outlive it."""

import contextlib
import os
import sys
import threading
import time
from multiprocessing.connection import Connection

from tilewright.errors import Error


def _follow(parent: int) -> None:
    """A kernel that hangs would never read the end of the pipe."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def main() -> None:
    threading.Thread(target=_follow, args=[int(sys.argv[2])], daemon=True).start()
    from tilewright.tools.tuning.bench import Bench

    pipe, bench = Connection(int(sys.argv[1])), None
    with contextlib.suppress(EOFError, ConnectionError):
        while True:
            method, arguments = pipe.recv()
            try:
                if bench is None:
                    bench, reply = Bench(*arguments), (None, "")
                else:
                    reply = getattr(bench, method)(*arguments), ""
            except Exception as error:
                reply = None, str(error) if isinstance(error, Error) else repr(error)
            del arguments
            pipe.send(reply)


if __name__ == "__main__":
    main()
