"""Stand-ins for a worker's objects. Each keeps its object, and the session, alive."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NoReturn

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.execution.timing import BenchmarkResult
from tilewright.runtime.program.program import TensorInfo
from tilewright.runtime.rpc.client import Handle, Proxy
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.tensor import Tensor


class RemoteTensor(Proxy, Tensor):
    def __init__(
        self,
        handle: Handle,
        device: Device,
        shape: tuple[int, ...],
        dtype: str,
        contents: Array | None,
    ) -> None:
        super().__init__(handle)
        self._device, self._shape, self._dtype = device, shape, dtype
        self._arrived = handle.client.connection.requests
        self._contents = {self._arrived: contents}
        """The contents that came with the reply, by request count: valid until the next one."""

    @property
    def is_fresh(self) -> bool:
        """Whether no request was made since this arrived, so that nothing can have changed."""
        return self._arrived == self.handle.client.connection.requests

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
        contents = self._contents.pop(self.handle.client.connection.requests, None)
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


class RemoteFunction(Proxy):
    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._request("call", arguments, keywords, what=self.member or "")

    def __repr__(self) -> str:
        return f"<function {self.member or self.handle.number} on {self.handle.client.address}>"


class RemoteFunctionSet(Proxy, FunctionSet):
    def __init__(self, handle: Handle, device: Device, names: Sequence[str]) -> None:
        Proxy.__init__(self, handle)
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


class RemoteVirtualMachine(RemoteFunctionSet):
    def as_text(self) -> str:
        return self._request("as_text")


class RemoteModule(RemoteFunctionSet):
    """A remote module has the members of a `tw.Module`, except `export_library` and states."""

    @cached_property
    def target(self) -> str:
        return self._request("module_target")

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
