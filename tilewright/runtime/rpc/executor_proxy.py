"""The stand-in for an executor. Setting inputs, running and reading outputs is one exchange."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.execution.functions import Function
from tilewright.runtime.rpc.client import Handle
from tilewright.runtime.rpc.proxies import RemoteFunction, RemoteFunctionSet, RemoteTensor
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.tensor import Tensor, from_dlpack


class RemoteExecutor(RemoteFunctionSet):
    """Saves round trips by expecting the last run's input shapes, and the same outputs read."""

    def __init__(self, handle: Handle, device: Device, names: Sequence[str]) -> None:
        super().__init__(handle, device, names)
        self._accepted: dict[object, object] = {}
        """The element type and shape with which each input or weight was last set."""
        self._read: set[object] = set()
        """The outputs that were asked for since the last run."""
        self._outputs: dict[object, RemoteTensor] = {}
        """The outputs that came with the last run's reply."""

    def _functions(self) -> Mapping[str, Function]:
        own = {
            "set_input": self._set_input,
            "load_params": self._load_params,
            "set_input_zero_copy": partial(self._zero_copy, "set_input_zero_copy"),
            "set_output_zero_copy": partial(self._zero_copy, "set_output_zero_copy"),
            "run": self._run,
            "get_output": self._get_output,
        }
        return {
            name: _Shortcut(self.handle, name, own[name]) if name in own else function
            for name, function in super()._functions().items()
        }

    def _call(self, name: str, *arguments: object) -> Any:
        return RemoteFunction(self.handle, name)(*arguments)

    def _set_input(self, key: object, value: object) -> None:
        self._set([(key, value)], "set_input", key, value)

    def _load_params(self, params: object) -> None:
        if isinstance(params, Mapping):
            values = cast("Mapping[object, object]", params)
            self._set(list(values.items()), "load_params", values)
        else:
            self._call("load_params", params)

    def _set(self, pairs: Sequence[tuple[object, object]], name: str, *arguments: object) -> None:
        """Postpone the call if each key, type and shape was accepted before: it cannot fail."""
        forms = {key: _form(value) for key, value in pairs if _is_key(key)}
        known = sum(form is not None and form == self._accepted.get(x) for x, form in forms.items())
        call = RemoteFunction(self.handle, name), arguments, dict[str, object]()
        if known < len(pairs) or not self.handle.client.postpone("call", *call):
            self._call(name, *arguments)
            self._accepted |= forms

    def _zero_copy(self, name: str, key: object, value: object) -> None:
        if not self._is_there(value):
            raise Error(
                f"{name} uses the tensor for {key!r} in place, so it must be on the server; "
                "make it with tw.tensor or tw.empty on remote.cpu() or remote.cuda()"
            )
        self._call(name, key, value)

    def _run(self) -> None:
        wanted, self._read, self._outputs = list(self._read), set(), {}
        self._outputs = self._request("run_executor", wanted, what="run")

    def _get_output(self, key: object, out: object = None) -> Tensor:
        if self._is_there(out):
            return self._call("get_output", key, out)
        if out is not None:  # The server cannot reach the caller's own memory.
            target = out if isinstance(out, Tensor) else from_dlpack(out)
            return target.copyfrom(self._get_output(key))
        if not _is_key(key):
            return self._call("get_output", key)
        early = self._outputs.pop(key, None)
        output = early if early is not None and early.is_fresh else self._call("get_output", key)
        self._read.add(key)
        return output

    def _is_there(self, value: object) -> bool:
        return isinstance(value, RemoteTensor) and value.handle.client is self.handle.client


class _Shortcut(RemoteFunction):
    """Calling it runs `function` here. Passed to the server, it is the executor's own `member`."""

    def __init__(self, handle: Handle, member: str, function: Function) -> None:
        super().__init__(handle, member)
        self._function = function

    def __call__(self, /, *arguments: object, **keywords: object) -> Any:
        return self._function(*arguments, **keywords)


def _is_key(key: object) -> bool:
    """By exact type, since 0.0 equals the key 0 in a dictionary but is not a valid key."""
    return type(key) in (int, str)


def _form(value: object) -> object:
    """What an executor checks of an array or a tensor. `None` for any other value."""
    if isinstance(value, np.ndarray | Tensor):
        array = cast("Array | Tensor", value)
        return type(array), array.dtype, array.shape
    return None
