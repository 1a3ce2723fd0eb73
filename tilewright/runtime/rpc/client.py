"""A client's requests, and the turning of proxies into references and back."""

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from tilewright.errors import Error
from tilewright.runtime.rpc import proxies, wire
from tilewright.runtime.rpc.connection import Connection
from tilewright.runtime.rpc.executor_proxy import RemoteExecutor
from tilewright.runtime.rpc.proxies import Handle, Proxy
from tilewright.runtime.tensors.device import Device, RemoteDevice
from tilewright.runtime.tensors.tensor import host_array

_PROXIES: dict[str, Callable[..., object]] = {
    "tensor": proxies.RemoteTensor,
    "function": proxies.RemoteFunction,
    "functions": proxies.RemoteFunctionSet,
    "executor": RemoteExecutor,
    "vm": proxies.RemoteVirtualMachine,
    "module": proxies.RemoteModule,
}


class Client:
    """Makes requests of a worker, with proxies in the place of its objects."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self.address = connection.address
        self.timeout: float | None = None
        self.released: deque[int] = deque()
        """Handles that no proxy has any more. They go with the next request."""
        error, _ = connection.exchange("connecting", None, self._resolve)
        if error is not None:
            connection.close()
            raise Error(f"{self.address}: connecting failed: {error}")

    def request(self, operation: str, *arguments: object, what: str = "") -> Any:
        released = list(_taken(self.released))
        try:
            request = wire.pack((released, operation, arguments), self._refer)
        except BaseException:
            self.released.extend(released)
            raise
        what, seconds = f"'{what or operation}'", self.timeout or 0
        error, result = self.connection.exchange(what, request, self._resolve, seconds)
        if error is not None:
            raise Error(error)
        return result

    def postpone(self, operation: str, *arguments: object) -> bool:
        """For a request that is sure to succeed and has no result. False if it has to go now."""
        return self.connection.postpone(wire.pack(((), operation, arguments), self._refer))

    def _refer(self, value: Any) -> object:
        if isinstance(value, RemoteDevice) and value.peer is not self:
            raise Error(f"the device {value} belongs to another session; use one of this session")
        if isinstance(value, Device):
            return wire.Reference("device", value.kind, value.index)
        if isinstance(value, Proxy) and value.handle.client is self:
            return wire.Reference("object", value.handle.number, value.member)
        if any(hasattr(value, n) for n in ("__dlpack__", "__cuda_array_interface__", "__array__")):
            return host_array(value, "a tensor for the server")
        raise Error(
            f"cannot send a {type(value).__name__} to {self.address}; pass numbers, strings, "
            "bytes, arrays, tensors, this session's objects, or lists or dictionaries of them"
        )

    def _resolve(self, kind: str, *items: Any) -> object:
        if kind == "device":
            return RemoteDevice(*items, peer=self)
        return _PROXIES[kind](Handle(self, items[0]), *items[1:])


def _taken(queue: deque[int]) -> Iterator[int]:
    """With no lock, since the collector may add to it at any point, on any thread."""
    try:
        while True:
            yield queue.popleft()
    except IndexError:
        return
