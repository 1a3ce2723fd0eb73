"""A server in a process of its own, where the caller's forks and its GIL cannot disturb gRPC."""

import atexit
import contextlib
import json
import os
import socket
import sys
from collections.abc import Sequence
from dataclasses import asdict
from typing import Self

from tilewright.errors import Error
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.rpc import transport
from tilewright.runtime.rpc.listener import Listener
from tilewright.runtime.rpc.process import start_python
from tilewright.runtime.rpc.settings import Settings, new_token


class Server:
    """Serves until `terminate`, or until the process that made it ends.

    Whoever has the token can run any code as this user.
    """

    def __init__(
        self,
        host: str = Settings.host,
        port: int = 0,
        *,
        token: str | None = None,
        certificate: str | os.PathLike[str] | None = None,
        private_key: str | os.PathLike[str] | None = None,
        insecure: bool = False,
        timeout: float = Settings.timeout,
        max_upload_mb: float = Settings.max_upload_mb,
        max_clients: int = Settings.max_clients,
        imports: Sequence[str] = (),
    ) -> None:
        """Port 0 takes a free one. `timeout` is the seconds that one call may take.

        Each worker imports the modules `imports`, which may add functions with `register_func`.
        """
        settings = Settings(
            host=host,
            port=port,
            token=new_token() if token is None else token,
            certificate=None if certificate is None else str(as_path(certificate)),
            private_key=None if private_key is None else str(as_path(private_key)),
            insecure=bool(insecure),
            timeout=transport.checked_seconds(timeout),
            max_upload_mb=max_upload_mb,
            max_clients=max_clients,
            imports=(imports,) if isinstance(imports, str) else tuple(imports),
        )
        self.host, self.token = host, settings.token
        self._owner = os.getpid()
        self._socket, self._process = start_python(__name__)
        self.pid = self._process.pid
        atexit.register(self.terminate)
        try:
            self.port = self._start(settings)
        except BaseException:
            self.terminate()
            raise

    def terminate(self) -> None:
        """Stop, and end every session. On return, their processes and files are gone."""
        if os.getpid() == self._owner:  # A forked child must leave its parent's server alone.
            with self._socket, contextlib.suppress(OSError):
                self._socket.shutdown(socket.SHUT_RDWR)
            self._process.wait()
            atexit.unregister(self.terminate)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.terminate()

    def __repr__(self) -> str:
        return f"<tw.rpc.Server on {transport.address_of(self.host, self.port)}>"

    def _start(self, settings: Settings) -> int:
        """Send the settings by the socket: on a command line, any user could read the token."""
        try:
            self._socket.sendall(json.dumps(asdict(settings), default=int).encode() + b"\n")
            with self._socket.makefile() as lines:
                error, port = json.loads(lines.readline())
        except (OSError, ValueError):
            raise Error(
                "the server's process ended as it started; see its standard error"
            ) from None
        if error is not None:
            raise Error(error)
        return port


def _main(owner: socket.socket) -> None:
    with owner.makefile("rw") as lines:
        try:
            listener = Listener(Settings(**json.loads(lines.readline())))
        except Error as error:
            print(json.dumps([str(error), None]), file=lines)
            return
        with listener:
            print(json.dumps([None, listener.port]), file=lines, flush=True)
            lines.read()


if __name__ == "__main__":
    with contextlib.suppress(ConnectionError):
        _main(socket.socket(fileno=int(sys.argv[1])))
