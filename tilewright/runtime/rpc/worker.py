"""The process that serves one client: `python -m ...worker SOCKET FOLDER UPLOAD_LIMIT IMPORT...`"""

import contextlib
import importlib
import itertools
import os
import select
import shutil
import signal
import socket
import sys
import threading
import traceback
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.executor import Executor
from tilewright.runtime.execution.functions import FunctionSet
from tilewright.runtime.module import Module
from tilewright.runtime.rpc import wire
from tilewright.runtime.rpc.service import Service
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.tensor import Tensor, own_array
from tilewright.runtime.vm import VirtualMachine

_SENT_ALONG = 64 << 10
"""A reply carries up to this many bytes of its tensors' contents, which saves a round trip."""


class _Worker:
    """Requests are `(released, operation, arguments)`, and replies are `(error, result)`.

    A message's requests run in order until one fails, and the last that ran gives its one reply.
    """

    def __init__(self, server: socket.socket, service: Service) -> None:
        self._server = server
        self._reader = open(server.fileno(), "rb", closefd=False)  # noqa: SIM115
        self._service = service
        self._objects: dict[int, Any] = {}
        """What the client has references to."""
        self._handles = itertools.count()
        self._new: dict[int, Any] = {}
        self._room = 0

    def serve_one(self) -> None:
        requests = wire.unpack(self._fill, self._resolve)
        for released, _, _ in requests:
            for handle in released:
                del self._objects[handle]
        try:
            result = None
            for _, operation, arguments in requests:
                _make_read_only(arguments)
                self._room = _SENT_ALONG if operation in ("call", "run_executor") else 0
                result = self._service.operations[operation](*arguments)
            reply = wire.pack((None, result), self._refer)
            self._objects |= self._new
        except Exception as error:
            reply = wire.pack((_explain(error), None), self._refer)
        self._new.clear()
        self._send(reply)

    def greet(self, error: str | None) -> None:
        self._send(wire.pack((error, None), self._refer))

    def _send(self, reply: wire.Packed) -> None:
        for chunk in wire.chunks(wire.message([reply])):
            self._server.sendall(chunk)

    def _fill(self, buffer: memoryview) -> None:
        if self._reader.readinto(buffer) < len(buffer):
            raise ConnectionError

    def _resolve(self, kind: str, *items: Any) -> object:
        if kind == "device":
            return Device(*items)
        handle, member = items
        return self._objects[handle] if member is None else self._objects[handle][member]

    def _refer(self, value: object) -> wire.Reference:
        if isinstance(value, Device):
            return wire.Reference("device", value.kind, value.index)
        handle = next(self._handles)
        self._new[handle] = value
        if isinstance(value, Tensor):
            facts = value.device, value.shape, value.dtype, self._contents(value)
            return wire.Reference("tensor", handle, *facts)
        if isinstance(value, FunctionSet):
            kinds = {Module: "module", VirtualMachine: "vm", Executor: "executor"}
            kind = next((kinds[c] for c in kinds if isinstance(value, c)), "functions")
            return wire.Reference(kind, handle, value.device, value.function_names())
        if callable(value):
            return wire.Reference("function", handle)
        raise Error(
            f"the result holds a {type(value).__name__}, which cannot be sent; return numbers, "
            "strings, bytes, arrays, tensors, modules, functions, or lists or dictionaries of them"
        )

    def _contents(self, tensor: Tensor) -> Array | None:
        array = own_array(tensor)
        if not isinstance(array, np.ndarray) or array.nbytes > self._room:
            return None
        self._room -= array.nbytes
        return array


def _make_read_only(value: object) -> None:
    """Writing to the client's array would change only this copy of it, so that must fail."""
    if isinstance(value, np.ndarray):
        value.flags.writeable = False
    elif isinstance(value, dict | list | tuple):
        for item in cast("Iterable[object]", value.values() if isinstance(value, dict) else value):
            _make_read_only(item)


def _explain(error: Exception) -> str:
    text = str(error) if isinstance(error, Error) else f"{type(error).__name__}: {error}"
    if "read-only" in text:
        text += " (on a server, only a tensor made on remote.cpu() or remote.cuda() is writable)"
    return text


def _leave_with(server: socket.socket, root: Path) -> None:
    """When the server's socket closes, delete the files and die, even in the middle of a kernel."""
    poll = select.poll()
    poll.register(server, select.POLLRDHUP)
    poll.poll()
    shutil.rmtree(root, ignore_errors=True)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(server: socket.socket, root: Path, upload_limit: int, imports: Sequence[str]) -> None:
    service = Service(root, upload_limit)
    worker = _Worker(server, service)
    problem = None
    for name in imports:
        try:
            importlib.import_module(name)
        except Exception as error:
            problem = f"its worker cannot import {name} ({_explain(error)}); mend its --import"
    os.chdir(service.uploads.folder)
    worker.greet(problem)
    while True:
        worker.serve_one()


def main(descriptor: str, folder: str, upload_limit: str, *imports: str) -> None:
    server = socket.socket(fileno=int(descriptor))
    server.set_inheritable(False)  # A child that kept it open would hide our death.
    watcher = threading.Thread(target=_leave_with, args=(server, Path(folder)), daemon=True)
    watcher.start()
    try:
        # If the client leaves at once, the watcher may have deleted the folder already.
        with contextlib.suppress(ConnectionError, FileNotFoundError):
            _serve(server, Path(folder), int(upload_limit), imports)
        watcher.join(10)
    except BaseException:
        traceback.print_exc()
    os._exit(1)  # An orderly exit would close the socket before the status is there to report.


if __name__ == "__main__":
    main(*sys.argv[1:])
