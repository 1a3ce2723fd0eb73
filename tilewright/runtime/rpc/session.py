"""A client's view of a server, and the same view of this process."""

import io
import os
import shutil
import tempfile
import threading
import weakref
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property, partial
from pathlib import Path
from typing import Any, BinaryIO, NoReturn, Self

from tilewright.errors import Error
from tilewright.runtime.execution.functions import Function
from tilewright.runtime.files.atomic import scratch_folder
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.module import Module
from tilewright.runtime.rpc import proxies, transport
from tilewright.runtime.rpc.client import Client
from tilewright.runtime.rpc.connection import Connection
from tilewright.runtime.rpc.executor_proxy import RemoteExecutor
from tilewright.runtime.rpc.service import Service
from tilewright.runtime.tensors import device as devices
from tilewright.runtime.tensors.device import Device, RemoteDevice

_UPLOAD_STEP = 8 << 20
_PROXIES = {
    "tensor": proxies.RemoteTensor,
    "function": proxies.RemoteFunction,
    "functions": proxies.RemoteFunctionSet,
    "executor": RemoteExecutor,
    "vm": proxies.RemoteVirtualMachine,
    "module": proxies.RemoteModule,
}


class Session(ABC):
    """A session ends with `close`, or when neither it nor anything from it is in use."""

    timeout: float | None = None
    """The seconds that one call may take, if that is to be less than the server allows."""
    reconnect: "Callable[[], Session] | None" = None
    """Opens a new session with the same server. It can be pickled for another process."""

    def __init__(self) -> None:
        self._uploading = threading.RLock()

    @abstractmethod
    def close(self) -> None:
        """End the session, and free all that it has on the far side."""

    @abstractmethod
    def _request(self, operation: str, *arguments: object) -> Any: ...

    @abstractmethod
    def _own(self, device: Device) -> Device: ...

    def device(self, name: str | Device, index: int = 0) -> Device:
        """As `tw.device`, but on the far side."""
        found = devices.device(name, index)
        return self._own(Device(found.kind, found.index))

    def cpu(self, index: int = 0) -> Device:
        return self.device("cpu", index)

    def cuda(self, index: int = 0) -> Device:
        return self.device("cuda", index)

    @cached_property
    def target(self) -> str:
        """What to give `tw.compile` for the far side's CPU."""
        return self.target_for("cpu")

    def target_for(self, device: str | Device) -> str:
        """What to give `tw.compile` for one of the far side's devices, such as `"cuda"`."""
        return self._request("target", self.device(device))

    def get_function(self, name: str) -> Function:
        """One of the far side's global functions."""
        return self._request("get_function", name)

    def upload(
        self, data: str | os.PathLike[str] | bytes | bytearray, target: str | None = None
    ) -> str:
        """Send a file, a folder or bytes, named `target` or as here. Returns the path there."""
        if isinstance(data, bytes | bytearray):
            if target is None:
                raise Error("bytes have no name; pass one, as in upload(data, 'model.so')")
            return self._upload(target, {".": (len(data), partial(io.BytesIO, data))}, [])
        path = as_path(data)
        absolute = os.path.abspath(path)
        try:
            files = {
                str(file.relative_to(path)): (file.stat().st_size, partial(_open, file))
                for file in _files(path)
            }
            name = os.path.basename(absolute) if target is None else target
            return self._upload(name, files, [str(path), absolute])
        except OSError as error:
            raise Error(f"cannot upload {error.filename or path}: {error.strerror}") from None

    def remove(self, name: str | os.PathLike[str]) -> None:
        """Delete an upload. A module that was loaded from it goes on working."""
        self._request("remove", as_path(name))

    def load_module(self, module: str | os.PathLike[str] | Module) -> Module | proxies.RemoteModule:
        """Load an upload, by the path that `upload` got or returned, or by its name.

        A module of this process is exported, uploaded and loaded, and leaves no file.
        """
        if not isinstance(module, Module):
            return self._request("load_module", as_path(module))
        with scratch_folder(Path(tempfile.gettempdir())) as folder:
            path = folder / f"{folder.name}.tar"
            module.export_library(path)
            self.upload(path)
        try:
            return self.load_module(path.name)
        finally:
            self.remove(path.name)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise Error("a session cannot be pickled or copied; connect again in the other process")

    def _upload(
        self, name: str, files: dict[str, tuple[int, Callable[[], BinaryIO]]], sources: list[str]
    ) -> str:
        with self._uploading:
            self._request("begin_upload", name, {key: size for key, (size, _) in files.items()})
            for key, (_, open_file) in files.items():
                with open_file() as file:
                    while data := file.read(_UPLOAD_STEP):
                        self._request("append_upload", key, data)
            return self._request("finish_upload", sources)


class LocalSession(Session):
    """A session with this process. Its devices, modules and tensors are the ordinary ones."""

    def __init__(self) -> None:
        super().__init__()
        root = Path(tempfile.mkdtemp(prefix="tilewright-rpc-")).resolve()
        self._remove_files = weakref.finalize(self, _remove_folder, root, os.getpid())
        self._service = Service(root)

    def close(self) -> None:
        self._remove_files()

    def __repr__(self) -> str:
        return "<tw.rpc.LocalSession>"

    def _request(self, operation: str, *arguments: object) -> Any:
        if not self._remove_files.alive:
            raise Error("the session has ended: it was closed; make another")
        return self._service.operations[operation](*arguments)

    def _own(self, device: Device) -> Device:
        return device


class _RemoteSession(Session):
    def __init__(self, client: Client) -> None:
        super().__init__()
        self._client = client

    @property
    def timeout(self) -> float | None:
        return self._client.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:  # pyright: ignore[reportIncompatibleVariableOverride]
        self._client.timeout = None if seconds is None else transport.checked_seconds(seconds)

    def close(self) -> None:
        self._client.connection.close()

    def __repr__(self) -> str:
        return f"<tw.rpc.Session with {self._client.address}>"

    def _request(self, operation: str, *arguments: object) -> Any:
        return self._client.request(operation, *arguments)

    def _own(self, device: Device) -> Device:
        return RemoteDevice(device.kind, device.index, peer=self._client)


def connect(
    host: str,
    port: int,
    token: str | None = None,
    *,
    timeout: float | None = None,
    certificate: str | os.PathLike[str] | None = None,
    insecure: bool = False,
) -> Session:
    """Open a session with a server. `token` defaults to `$TILEWRIGHT_RPC_TOKEN`.

    With `certificate`, the server's own or its authority's, the connection uses TLS.
    """
    address = transport.address_of(host, port)
    if certificate is None and not (insecure or transport.is_loopback(host)):
        raise Error(
            f"refusing to send a token to {host} without TLS; give the server's certificate, "
            "tunnel from 127.0.0.1 with SSH, or on a network that you trust pass insecure=True or "
            "--insecure"
        )
    if not (token := token or os.environ.get(transport.TOKEN_VARIABLE)):
        raise Error(
            f"connecting to {address} takes the server's token; pass it, or set "
            f"{transport.TOKEN_VARIABLE}"
        )
    seconds = None if timeout is None else transport.checked_seconds(timeout)
    roots = None if certificate is None else transport.read_certificate(certificate)
    connection = Connection(address, transport.token_bytes(token), roots)
    session = _RemoteSession(Client(connection, _PROXIES))
    session.timeout = seconds
    session.reconnect = partial(
        connect, host, port, token, timeout=timeout, certificate=certificate, insecure=insecure
    )
    return session


def _files(path: Path) -> list[Path]:
    """Links to files are followed, since download caches are made of them."""
    if not path.is_dir():
        return [path]
    if files := sorted(file for file in path.rglob("*") if file.is_file()):
        return files
    raise Error(f"cannot upload {path}: the folder has no files")


def _open(file: Path) -> BinaryIO:
    return file.open("rb")


def _remove_folder(root: Path, owner: int) -> None:
    if os.getpid() == owner:  # A forked child's exit must leave its parent's files alone.
        shutil.rmtree(root, ignore_errors=True)
