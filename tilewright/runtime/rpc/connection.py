"""A client's stream to a server."""

import contextlib
import os
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from queue import SimpleQueue
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.rpc import transport, wire

_Outbox = SimpleQueue[Sequence[wire.Piece] | None]

_MOST_POSTPONED = 4 * wire.CHUNK
"""The most bytes to hold back. For larger requests, one more round trip hardly matters."""

_open: dict[_Outbox, int] = {}
"""For each connection that has not ended, the process that made it."""


class Connection:
    """One exchange at a time. A failed one may leave half a message, so it ends the connection."""

    def __init__(self, address: str, token: bytes, certificate: bytes | None) -> None:
        if set(_open.values()) - {os.getpid()}:
            raise Error(
                "this process was forked while a session was open, which gRPC does not survive; "
                "connect after the fork, or use multiprocessing's 'spawn' start method"
            )
        self.address = address
        self._grpc = grpc = transport.import_grpc()
        options = [
            *transport.KEEPALIVE.items(),
            ("grpc.enable_http_proxy", 0),  # The token goes nowhere but to the server.
            ("grpc.use_local_subchannel_pool", 1),  # Or it inherits an earlier failure's delay.
        ]
        if certificate is None:
            self._channel = grpc.insecure_channel(f"dns:///{address}", options)
        else:
            credentials = grpc.ssl_channel_credentials(certificate)
            self._channel = grpc.secure_channel(f"dns:///{address}", credentials, options)
        self._outbox: _Outbox = SimpleQueue()
        self._stream = self._channel.stream_stream(f"/{transport.SERVICE}/{transport.METHOD}")(
            _outgoing(self._outbox), metadata=[(transport.TOKEN_KEY, token)]
        )
        # The collector may run this on one of gRPC's own threads, where it must not wait.
        self._end_requests = weakref.finalize(self, _finish, self._outbox)
        self._unread = memoryview(b"")
        self._lock = threading.Lock()
        self._pid = os.getpid()
        self._ended = ""
        self._postponed = list[bytes]()
        self._postponed_bytes = 0
        self.requests = 0
        """A count of the requests. While it stays the same, so does the worker's state."""
        _open[self._outbox] = self._pid

    def postpone(self, request: wire.Packed) -> bool:
        """Keep a copy to send ahead of the next request. False if there is no room."""
        size = sum(map(len, request))
        with self._turn():
            if self._postponed_bytes + size > _MOST_POSTPONED:
                return False
            self._postponed.append(b"".join(request))
            self._postponed_bytes += size
            self.requests += 1
            return True

    def exchange(
        self,
        what: str,
        request: wire.Packed | None,
        resolve: Callable[..., object],
        seconds: float = 0,
    ) -> Any:
        """Send a request, if any, and read the reply. `what` names it in errors."""
        with self._turn():
            self.requests += 1
            try:
                if request is not None:
                    values = [*([x] for x in self._postponed), request]
                    self._postponed, self._postponed_bytes = [], 0
                    self._outbox.put(wire.message(values, seconds))
                (reply,) = wire.unpack(self._fill, resolve)
                return reply
            except (self._grpc.RpcError, StopIteration):
                self._end(f"{what} failed: {self._reason(connected=request is not None)}")
                raise Error(f"{self.address}: {self._ended}") from None
            except BaseException as error:
                self._end(f"{what} was cut short by {type(error).__name__}; connect again")
                raise

    def close(self) -> None:
        """Waits until the server has cleaned up, or cuts short another thread's exchange."""
        if os.getpid() != self._pid:
            return
        if self._lock.acquire(blocking=False):
            try:
                if not self._ended:
                    self._end_requests()
                    with contextlib.suppress(self._grpc.RpcError):
                        next(self._stream, None)
            finally:
                self._lock.release()
        self._end("it was closed; connect again")

    @contextlib.contextmanager
    def _turn(self) -> Generator[None]:
        if os.getpid() != self._pid:
            raise Error("a forked child cannot use its parent's session; connect after the fork")
        with self._lock:
            if self._ended:
                raise Error(f"the session with {self.address} has ended: {self._ended}")
            yield

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        self._end_requests()
        self._channel.close()

    def _fill(self, buffer: memoryview) -> None:
        while buffer:
            if not self._unread:
                self._unread = memoryview(next(self._stream))
            count = min(len(buffer), len(self._unread))
            buffer[:count] = self._unread[:count]
            buffer, self._unread = buffer[count:], self._unread[count:]

    def _reason(self, *, connected: bool) -> str:
        code, details = self._stream.code().name, self._stream.details()
        if code in ("ABORTED", "FAILED_PRECONDITION", "UNAUTHENTICATED"):
            return details  # The server's own words.
        if code == "UNIMPLEMENTED":
            return "it speaks another protocol; use the same Tilewright on both ends"
        if connected:
            return f"the server has stopped or cannot be reached ({details}); connect again"
        return (
            f"no server answers there ({details}); start one with `tilewright serve`, and pass a "
            "certificate just if it has one"
        )


def _finish(outbox: _Outbox) -> None:
    outbox.put(None)
    del _open[outbox]


def _outgoing(outbox: _Outbox) -> Iterator[bytes]:
    """gRPC sends each chunk before it asks for the next, so a large array is never copied whole."""
    while (pieces := outbox.get()) is not None:
        yield from wire.chunks(pieces)
        del pieces  # Or the caller's arrays would live until the next request.
