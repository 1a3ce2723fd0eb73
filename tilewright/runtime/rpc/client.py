"""A client's requests, and the turning of proxies into references and back."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

from tilewright.errors import Error
from tilewright.runtime.rpc import wire
from tilewright.runtime.rpc.connection import Connection
from tilewright.runtime.tensors.device import Device, RemoteDevice
from tilewright.runtime.tensors.tensor import host_array


class Handle:
    """The number of an object in the worker, which may free the object when this is dropped."""

    def __init__(self, client: Client, number: int) -> None:
        self.client = client
        self.number = number

    def __del__(self) -> None:
        self.client.released.append(self.number)


class Proxy:
    def __init__(self, handle: Handle, member: str | None = None) -> None:
        """Stands for the worker's object or, with `member`, for its function of that name."""
        self.handle = handle
        self.member = member

    def __reduce__(self) -> NoReturn:
        raise Error("what is on a server cannot be pickled or copied; a tensor has .numpy()")

    def _request(self, operation: str, *arguments: object, what: str = "") -> Any:
        return self.handle.client.request(operation, self, *arguments, what=what)


class Client:
    """Makes requests of a worker, with proxies in the place of its objects."""

    def __init__(self, connection: Connection, proxies: Mapping[str, Callable[..., Proxy]]) -> None:
        """`proxies` has the class for each kind of object that a reply can refer to."""
        self._proxies = proxies
        self.connection = connection
        self.address = connection.address
        self.timeout: float | None = None
        self.released: deque[int] = deque()
        """Handles that no proxy has any more. The next request tells the worker."""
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
        """Hold back a request that cannot fail and has no result. False if there is no room."""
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
        return self._proxies[kind](Handle(self, items[0]), *items[1:])


def _taken(queue: deque[int]) -> Iterator[int]:
    """Empty the queue. No lock, since the garbage collector may add to it on any thread."""
    try:
        while True:
            yield queue.popleft()
    except IndexError:
        return
