"""Admits clients, and passes their messages to a worker each. It runs none of their code."""

import atexit
import hmac
import logging
import os
import secrets
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future
from typing import Any, Self, cast

from tilewright.errors import Error
from tilewright.runtime.rpc import transport
from tilewright.runtime.rpc.process import WorkerProcess
from tilewright.runtime.rpc.wire import HEADER

LOG = logging.getLogger("tilewright.rpc")

_START_SECONDS = 120


class Server:
    """Serves on background threads until `terminate`, or until the process ends.

    Whoever has the token can run any code as this user.
    """

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        *,
        token: str | None = None,
        certificate: str | os.PathLike[str] | None = None,
        private_key: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = 300,
        max_upload_mb: float = 8000,
        max_clients: int = 32,
        imports: Sequence[str] = (),
    ) -> None:
        """Port 0 takes a free one. `timeout` is the seconds that one call may take.

        Each worker imports the modules `imports`, which may add functions with `register_func`.
        """
        address = transport.address_of(host, port)
        keys = _tls_keys(certificate, private_key)
        if not (keys or insecure or transport.is_loopback(host)):
            raise Error(
                f"refusing to serve on {host} without TLS, since whoever saw the token could run "
                "any code here; give a certificate and a private key, tunnel to 127.0.0.1 with "
                "SSH, or on a network that you trust pass insecure=True or --insecure"
            )
        for name, limit in (("max_upload_mb", max_upload_mb), ("max_clients", max_clients)):
            if not isinstance(cast(object, limit), int | float) or not limit > 0:
                raise Error(f"{name} must be a positive number, not {limit!r}")
        self.host = host
        self.token = secrets.token_hex(16) if token is None else token
        self._token = transport.token_bytes(self.token)
        self._timeout = transport.checked_seconds(timeout)
        self._upload_limit = round(min(max_upload_mb, 1e12) * 1e6)
        self._max_clients = max_clients
        self._imports = [imports] if isinstance(imports, str) else list(imports)
        self._lock = threading.Lock()
        self._workers: set[WorkerProcess] = set()
        self._stopped = False
        self._pid = os.getpid()
        self._grpc = transport.import_grpc()
        self._server, self.port = self._listen(address, keys)
        atexit.register(self.terminate)

    def terminate(self) -> None:
        """Stop, and end every session. On return, their processes and files are gone."""
        if os.getpid() != self._pid:  # They are not a forked child's to end.
            return
        with self._lock:
            self._stopped = True
            workers = list(self._workers)
        self._server.stop(None).wait()
        for worker in workers:
            worker.stop()
        atexit.unregister(self.terminate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        return f"<tw.rpc.Server on {transport.address_of(self.host, self.port)}>"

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
            if len(self._workers) >= self._max_clients:
                raise Error(
                    f"the server has its limit of {self._max_clients} clients; close one, or "
                    "start it with a higher --max-clients"
                )
            try:
                worker = WorkerProcess(self._upload_limit, self._imports)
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
    """Python waits at exit for a thread pool's threads, and a session may never end."""

    def submit(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future = Future[Any]()

        def run() -> None:
            try:
                fn(*args, **kwargs)
            finally:
                future.set_result(None)

        threading.Thread(target=run, name="tilewright-rpc", daemon=True).start()
        return future


def _tls_keys(
    certificate: str | os.PathLike[str] | None, private_key: str | os.PathLike[str] | None
) -> tuple[bytes, bytes] | None:
    if certificate is None and private_key is None:
        return None
    if certificate is None or private_key is None:
        raise Error("TLS needs both a certificate and its private key; give the other too")
    chain = transport.read_certificate(certificate)
    return transport.read_private_key(private_key, certificate), chain


def _fate(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    if status == -signal.SIGKILL:
        return "was killed, perhaps for lack of memory"
    return f"crashed with signal {-status} ({signal.strsignal(-status)})"
