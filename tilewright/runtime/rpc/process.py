"""A worker process, as its server sees it."""

import contextlib
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from tilewright.runtime.rpc.wire import CHUNK, HEADER


def start_python(
    module: str, *arguments: str, **environment: str
) -> tuple[socket.socket, subprocess.Popen[bytes]]:
    """Start a new Python with a socket to it. Neither gRPC nor CUDA would survive a fork.

    The child finds the same packages, and its first argument is its socket's descriptor.
    """
    ours, theirs = socket.socketpair()
    search_path = os.pathsep.join(map(os.path.abspath, sys.path))
    with theirs:
        return ours, subprocess.Popen(
            [sys.executable, "-P", "-m", module, str(theirs.fileno()), *arguments],
            env=os.environ | {"PYTHONPATH": search_path} | environment,
            stdin=subprocess.DEVNULL,
            pass_fds=[theirs.fileno()],
            process_group=0,  # Not a new session, which Linux schedules with no regard to `nice`.
        )


class WorkerProcess:
    """A worker has its own folder and process group, so `stop` can end all that it made."""

    def __init__(self, upload_limit: int, imports: Sequence[str]) -> None:
        self._lock = threading.Lock()
        self._root = Path(tempfile.mkdtemp(prefix="tilewright-rpc-")).resolve()
        try:
            (scratch := self._root / "tmp").mkdir()
            arguments = (str(self._root), str(upload_limit), *imports)
            self._socket, self._process = start_python(
                f"{__package__}.worker", *arguments, TMPDIR=str(scratch)
            )
        except BaseException:
            shutil.rmtree(self._root, ignore_errors=True)
            raise
        self.pid = self._process.pid
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, CHUNK)  # Fewer wake-ups.

    def send(self, chunk: bytes, seconds: float) -> None:
        self._socket.settimeout(seconds)
        self._socket.sendall(chunk)

    def reply(self, seconds: float) -> Iterator[bytes]:
        """One message in chunks. Raises `TimeoutError`, or another `OSError` if the worker died."""
        self._socket.settimeout(seconds)
        start = self._read(HEADER.size)
        size: int = HEADER.unpack(start)[0]
        while size:
            count = min(size, CHUNK - len(start))
            yield start + self._read(count)
            start, size = b"", size - count

    def hang_up(self) -> None:
        """End any wait for the worker. Any thread may call this, and it does not wait."""
        if self._lock.acquire(blocking=False):  # Otherwise `stop` is under way.
            with contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._lock.release()

    def stop(self) -> int:
        """Kill it, remove its files, and return its status. Any thread may call it, repeatedly."""
        with self._lock:
            if self._process.returncode is None:  # Its id cannot be reused before `wait`.
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(self.pid, signal.SIGKILL)
                self._process.wait()
                shutil.rmtree(self._root, ignore_errors=True)
            return self._process.wait()

    def close(self) -> None:
        """Stop, and close the socket. Only the thread that uses the socket may call this."""
        self.stop()
        with self._lock:
            self._socket.close()

    def _read(self, size: int) -> bytes:
        parts: list[bytes] = []
        while size:
            parts.append(self._socket.recv(size))
            if not parts[-1]:
                raise ConnectionError
            size -= len(parts[-1])
        return b"".join(parts)
