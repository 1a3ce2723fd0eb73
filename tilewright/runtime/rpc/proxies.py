"""Stand-ins for a worker's objects. Each keeps its object, and the session, alive."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.device import Device, RemoteDevice
from tilewright.runtime.functions import Function, FunctionSet
from tilewright.runtime.program import TensorInfo
from tilewright.runtime.rpc import wire
from tilewright.runtime.rpc.connection import Connection
from tilewright.runtime.tensor import Tensor, from_dlpack, host_array
from tilewright.runtime.timing import BenchmarkResult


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
            message = wire.pack((released, operation, arguments), self._refer, self.timeout or 0)
        except BaseException:
            self.released.extend(released)
            raise
        error, result = self.connection.exchange(f"'{what or operation}'", message, self._resolve)
        if error is not None:
            raise Error(error)
        return result

    def _refer(self, value: Any) -> object:
        if isinstance(value, RemoteDevice) and value.peer is not self:
            raise Error(f"the device {value} belongs to another session; use one of this session")
        if isinstance(value, Device):
            return wire.Reference("device", value.kind, value.index)
        if isinstance(value, _Proxy) and value.handle.client is self:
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
        return _PROXIES[kind](_Handle(self, items[0]), *items[1:])


def _taken(queue: deque[int]) -> Iterator[int]:
    """With no lock, since the collector may add to it at any point, on any thread."""
    try:
        while True:
            yield queue.popleft()
    except IndexError:
        return


class _Handle:
    def __init__(self, client: Client, number: int) -> None:
        self.client = client
        self.number = number

    def __del__(self) -> None:
        self.client.released.append(self.number)


class _Proxy:
    def __init__(self, handle: _Handle, member: str | None = None) -> None:
        """With `member`, it stands for that function of the object."""
        self.handle = handle
        self.member = member

    def __reduce__(self) -> NoReturn:
        raise Error("what is on a server cannot be pickled or copied; a tensor has .numpy()")

    def _request(self, operation: str, *arguments: object, what: str = "") -> Any:
        return self.handle.client.request(operation, self, *arguments, what=what)


class RemoteTensor(_Proxy, Tensor):
    def __init__(
        self,
        handle: _Handle,
        device: Device,
        shape: tuple[int, ...],
        dtype: str,
        contents: Array | None,
    ) -> None:
        super().__init__(handle)
        self._device, self._shape, self._dtype = device, shape, dtype
        # Only a request changes anything over there, so these are right until the next one.
        self._contents = {handle.client.connection.exchanges: contents}

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def dtype(self) -> str:
        return self._dtype

    @property
    def device(self) -> Device:
        return self._device

    def numpy(self) -> Array:
        contents = self._contents.pop(self.handle.client.connection.exchanges, None)
        return self._request("numpy") if contents is None else contents

    def copyfrom(self, source: object) -> Tensor:
        self._request("copyfrom", source)
        return self

    def __getattr__(self, name: str) -> NoReturn:
        if name == "_array":  # Every way to share a tensor's memory comes here.
            raise Error(f"a tensor on {self.device} cannot be shared; copy it with .numpy()")
        raise AttributeError(f"a remote tensor has no attribute '{name}'")

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        raise AttributeError

    def __repr__(self) -> str:
        return f"<tw.Tensor {self.dtype}{list(self.shape)} on {self.device}>"


class RemoteFunction(_Proxy):
    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._request("call", arguments, keywords, what=self.member or "")

    def __repr__(self) -> str:
        return f"<function {self.member or self.handle.number} on {self.handle.client.address}>"

    def _is_there(self, value: object) -> bool:
        return isinstance(value, RemoteTensor) and value.handle.client is self.handle.client


class _ZeroCopy(RemoteFunction):
    def __call__(self, /, key: object, value: object) -> None:  # pyright: ignore[reportIncompatibleMethodOverride]
        if not self._is_there(value):
            raise Error(
                f"{self.member} uses the tensor for {key!r} in place, so it must be on the server; "
                "make it with tw.tensor or tw.empty on remote.cpu() or remote.cuda()"
            )
        super().__call__(key, value)


class _GetOutput(RemoteFunction):
    def __call__(self, /, key: object, out: object = None) -> Tensor:  # pyright: ignore[reportIncompatibleMethodOverride]
        if out is None or self._is_there(out):
            return super().__call__(key, out)
        target = out if isinstance(out, Tensor) else from_dlpack(out)
        return target.copyfrom(super().__call__(key))


_EXECUTOR_FUNCTIONS: dict[str, type[RemoteFunction]] = {
    "set_input_zero_copy": _ZeroCopy,
    "set_output_zero_copy": _ZeroCopy,
    "get_output": _GetOutput,
}
"""These take the caller's own memory, which the server cannot reach."""


class RemoteFunctionSet(_Proxy, FunctionSet):
    def __init__(self, handle: _Handle, device: Device, names: Sequence[str]) -> None:
        _Proxy.__init__(self, handle)
        FunctionSet.__init__(self, device)
        self._names = names

    def time_evaluator(
        self,
        name: str,
        device: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., BenchmarkResult]:
        """The clock is on the server, so the times leave out the network."""
        return self._request("time_evaluator", name, device, number, repeat, min_repeat_ms)

    def __repr__(self) -> str:
        return f"<{type(self).__name__} on {self.device}>"

    def _functions(self) -> Mapping[str, Function]:
        return {name: RemoteFunction(self.handle, name) for name in self._names}


class RemoteExecutor(RemoteFunctionSet):
    def _functions(self) -> Mapping[str, Function]:
        kinds = _EXECUTOR_FUNCTIONS
        return {name: kinds.get(name, RemoteFunction)(self.handle, name) for name in self._names}


class RemoteVirtualMachine(RemoteFunctionSet):
    def as_text(self) -> str:
        return self._request("as_text")


class RemoteModule(RemoteFunctionSet):
    """It has the members of a `tw.Module`, but for `export_library`."""

    @cached_property
    def inputs(self) -> tuple[TensorInfo, ...]:
        return self._request("inputs")

    @cached_property
    def outputs(self) -> tuple[TensorInfo, ...]:
        return self._request("outputs")

    def run(self, inputs: Mapping[str, object]) -> list[Array]:
        return self._request("run", inputs)

    def get_source(self) -> str:
        return self._request("get_source")

    def get_graph_json(self) -> str:
        return self["get_graph_json"]()

    def get_params(self) -> dict[str, Tensor]:
        return self["get_graph_params"]()

    def remove_params(self) -> RemoteModule:
        return self["remove_params"]()

    def __iter__(self) -> Iterator[Any]:
        return iter((self.get_graph_json(), self.remove_params(), self.get_params()))


_PROXIES: dict[str, Callable[..., object]] = {
    "tensor": RemoteTensor,
    "function": RemoteFunction,
    "functions": RemoteFunctionSet,
    "executor": RemoteExecutor,
    "vm": RemoteVirtualMachine,
    "module": RemoteModule,
}
