"""Admits clients, and passes their messages to a worker each. It runs none of their code."""

import hmac
import logging
import signal
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from typing import Any, Self

from tilewright.errors import Error
from tilewright.runtime.rpc import transport
from tilewright.runtime.rpc.process import WorkerProcess
from tilewright.runtime.rpc.settings import Settings
from tilewright.runtime.rpc.wire import HEADER

LOG = logging.getLogger("tilewright.rpc")

_START_SECONDS = 120


class Listener:
    """Serves on threads of this process. Leaving its `with` ends every worker."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._token = transport.token_bytes(settings.token)
        self._timeout = transport.checked_seconds(settings.timeout)
        self._upload_limit = round(min(settings.max_upload_mb, 1e12) * 1e6)
        self._lock = threading.Lock()
        self._workers: set[WorkerProcess] = set()
        self._stopped = False
        self._grpc = transport.import_grpc()
        address = transport.address_of(settings.host, settings.port)
        self._server, self.port = self._listen(address, settings.tls_keys())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._stopped = True
            workers = list(self._workers)
        self._server.stop(None).wait()
        for worker in workers:
            worker.stop()

    def _listen(self, address: str, keys: tuple[bytes, bytes] | None) -> tuple[Any, int]:
        grpc = self._grpc
        methods = {transport.METHOD: grpc.stream_stream_rpc_method_handler(self._session)}
        server = grpc.server(
            _ThreadEach(),
            [grpc.method_handlers_generic_handler(transport.SERVICE, methods)],
            # By default a second server could share the port, and take half of the clients.
            options=[*transport.KEEPALIVE.items(), ("grpc.so_reuseport", 0)],
        )
        try:
            if keys:
                port = server.add_secure_port(address, grpc.ssl_server_credentials([keys]))
            else:
                port = server.add_insecure_port(address)
        except RuntimeError:
            raise Error(
                f"cannot listen on {address}; choose an address of this machine, and a port that "
                "is free, or 0 for any"
            ) from None
        server.start()
        return server, port

    def _session(self, requests: Iterator[bytes], context: Any) -> Iterator[bytes]:
        """`context.abort` raises. Its text completes the client's error."""
        codes, peer = self._grpc.StatusCode, context.peer()
        token = dict(context.invocation_metadata()).get(transport.TOKEN_KEY, b"")
        if not hmac.compare_digest(token, self._token):
            LOG.info("%s has the wrong token", peer)
            context.abort(codes.UNAUTHENTICATED, "the token is wrong; pass the server's own")
        try:
            worker = self._start_worker()
        except Error as error:
            LOG.info("%s is refused: %s", peer, error)
            return context.abort(codes.FAILED_PRECONDITION, str(error))
        LOG.info("%s has the worker %d", peer, worker.pid)
        try:
            if context.add_callback(worker.hang_up):
                yield from self._relay(requests, worker)
        except Error as error:
            if context.is_active():
                LOG.info("%s: %s", peer, error)
            context.abort(codes.ABORTED, str(error))
        finally:
            worker.close()
            with self._lock:
                self._workers.remove(worker)
            LOG.info("%s is gone", peer)

    def _start_worker(self) -> WorkerProcess:
        with self._lock:
            if self._stopped:
                raise Error("the server is stopping; start another")
            if len(self._workers) >= self._settings.max_clients:
                raise Error(
                    f"the server has its limit of {self._settings.max_clients} clients; close "
                    "one, or start it with a higher --max-clients"
                )
            try:
                worker = WorkerProcess(self._upload_limit, self._settings.imports)
            except OSError as error:
                raise Error(
                    f"the server cannot start a worker ({error}); check its memory and its TMPDIR"
                ) from None
            self._workers.add(worker)
        return worker

    def _relay(self, requests: Iterator[bytes], worker: WorkerProcess) -> Iterator[bytes]:
        """The worker's greeting, and then its reply to each request."""
        seconds, missing = _START_SECONDS, 0
        try:
            yield from worker.reply(seconds)
            for chunk in requests:
                if not missing and len(chunk) >= HEADER.size:
                    size, _, asked = HEADER.unpack_from(chunk)
                    seconds = asked if 0 < asked < self._timeout else self._timeout
                    missing = HEADER.size + size
                if not 0 < len(chunk) <= missing:
                    raise Error("the request is malformed; use the same Tilewright on both ends")
                missing -= len(chunk)
                worker.send(chunk, seconds)
                if not missing:
                    yield from worker.reply(seconds)
        except TimeoutError:
            limit = "the server's --timeout" if seconds >= self._timeout else "remote.timeout"
            raise Error(
                f"it took over {seconds:g} s, so its worker process was killed; connect again, "
                f"and raise {limit} if it needs longer"
            ) from None
        except OSError:
            raise Error(f"its worker process {_fate(worker.stop())}; connect again") from None


class _ThreadEach(Executor):
    """A daemon thread for each session. With a thread pool, Python would wait for them at exit."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                future.set_result(None)

        threading.Thread(target=run, name="tilewright-rpc", daemon=True).start()
        return future


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed with signal {-status} ({signal.strsignal(-status)})"
