"""An executor: one function with its tensors bound, to be run again and again."""

import operator
import threading
from collections.abc import Mapping, Sequence
from functools import partial
from numbers import Integral
from typing import Any, TypeAlias, cast

from tilewright.errors import Error
from tilewright.runtime.execution.entry import Entry
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.execution.state import State
from tilewright.runtime.params import read_params
from tilewright.runtime.program.program import TensorInfo
from tilewright.runtime.tensors.buffers import Buffer, copy_into, copy_to, on_host, prefix, start_of
from tilewright.runtime.tensors.signature import Shape, borrowed, check_shape, typed
from tilewright.runtime.tensors.tensor import Tensor
from tilewright.runtime.tensors.weights import some_of

Key: TypeAlias = int | str
"""An input's or an output's index or name."""


class _Port:
    """An input or an output, and the memory that is bound to it."""

    def __init__(self, role: str, index: int, info: TensorInfo) -> None:
        self.role = role
        self.index = index
        self.info = info
        self.bind(None)

    def bind(self, array: Buffer | None, *, lent: bool = False) -> None:
        self.array = array
        self.lent = lent
        """Whether the memory is the caller's."""
        self.start = 0 if array is None else start_of(array)
        self.end = 0 if array is None else self.start + array.nbytes

    def __str__(self) -> str:
        return f"{self.role} '{self.info.name}'"


class _Ports(list[_Port]):
    def __init__(self, role: str, infos: Sequence[TensorInfo]) -> None:
        super().__init__(_Port(role, index, info) for index, info in enumerate(infos))
        self._role = role
        self.by_name = {port.info.name: port for port in reversed(self)}

    def find(self, key: object) -> _Port:
        if isinstance(key, str) and key in self.by_name:
            return self.by_name[key]
        if isinstance(key, int | Integral) and 0 <= int(key) < len(self):
            return self[int(key)]
        raise Error(
            f"there is no {self._role} {key!r}; use an index below {len(self)}, or one of "
            f"{some_of([port.info.name for port in self])}"
        )


def _overlap(output: _Port, other: _Port) -> Error:
    return Error(
        f"{output} overlaps {other}; give it memory of its own (to swap two buffers, bind the "
        "input first)"
    )


class Executor(FunctionSet):
    """An executor has its own storage and table of weights. Calls from threads take turns."""

    EXPORTED: tuple[str, ...] = (
        "set_input",
        "set_input_zero_copy",
        "set_output_zero_copy",
        "load_params",
        "run",
        "get_input",
        "get_input_index",
        "get_input_names",
        "get_num_inputs",
        "get_output",
        "get_output_index",
        "get_output_names",
        "get_output_shapes",
        "get_num_outputs",
        "get_state",
        "reset_state",
    )

    def __init__(self, entry: Entry) -> None:
        super().__init__(entry.context.device)
        self._weights = entry.context.weights
        self._entry, self._signature = entry, entry.signature
        self._entries = {entry.signature: entry}
        self._inputs = _Ports("input", entry.signature.function.inputs)
        self._outputs = _Ports("output", entry.signature.function.outputs)
        self._late = [self._outputs[index] for index in self._entry.late_outputs]
        self._lock = threading.RLock()
        function = entry.signature.function
        self.state = State(function, self.device) if function.states else None
        self._prepared = False
        self._changed = False
        """Whether anything was set since the last run."""
        self._results: dict[int, Buffer] | None = None
        self._early_results: dict[int, Buffer] = {}

    def set_input(self, key: Key, value: object) -> None:
        """Copy a value to an input, or to the weight of that name."""
        self.load_params({key if isinstance(key, str) else self._inputs.find(key).index: value})

    def load_params(self, params: bytes | Mapping[Any, object]) -> None:
        """Copy weights and inputs from a dictionary or a saved one: all, or on an error none."""
        values = params if isinstance(params, Mapping) else read_params(params)
        with self._lock:
            checked = [self._checked(key, value) for key, value in values.items()]
            self._weights.replace({k: on_host(x) for k, x in checked if isinstance(k, str)})
            for target, array in checked:
                self._changed = True
                if isinstance(target, str):
                    continue
                if target.array is None or target.lent or target.array.shape != array.shape:
                    self._bind(target, copy_to(array, self.device))
                else:
                    copy_into(target.array, array)

    def set_input_zero_copy(self, key: Key, value: object) -> None:
        """Read an input from the caller's memory, at every run until it is set again."""
        port = self._inputs.find(key)
        array = borrowed(port.info, value, "input", written=port.info.written, device=self.device)
        self._signature.check_input(port.index, array.shape)
        with self._lock:
            self._bind(port, array, lent=True)

    def set_output_zero_copy(self, key: Key, value: object) -> None:
        """Write an output to the caller's memory.

        If its shape depends on the data, any large enough buffer will do.
        """
        port = self._outputs.find(key)
        array = borrowed(port.info, value, "output", written=True, device=self.device)
        rank_varies = self._signature.others or port.index in self._entry.squeezed_outputs
        if port not in self._late and not rank_varies:
            check_shape(port.info, array.shape, "output")
        start = start_of(array)
        end = start + array.nbytes
        with self._lock:
            for other in self._inputs:
                if other.start < end and start < other.end:
                    raise _overlap(port, other)
            self._bind(port, array, lent=True)

    def run(self) -> None:
        self.run_once(commit=True)

    def run_once(self, *, commit: bool) -> None:
        """Without `commit`, the state stays as it was, so that the next run does the same."""
        with self._lock:
            self._results, self._changed = None, False
            self._weights.require_all()
            if self.state is None:
                self._results = self._invoke()
            else:
                shapes, self._prepared = [array.shape for array in self._input_arrays()], False
                self._results = self._entry.with_state(
                    self.state, shapes, self._invoke, commit=commit
                )

    def get_state(self) -> State:
        """The state that its runs update."""
        if self.state is None:
            raise Error("the module has no states; compile it with states={'input': 'output'}")
        return self.state

    def reset_state(self) -> None:
        self.get_state().reset()

    def get_input(self, key: Key) -> Tensor:
        """The memory that the next run will read."""
        if isinstance(key, str) and key in self._weights and key not in self._inputs.by_name:
            array = self._weights.arrays().get(key)
        else:
            array = self._inputs.find(key).array
        if array is None:
            raise Error(f"input {key!r} is not set; call set_input first")
        return Tensor(array)

    def get_output(self, key: Key, out: object = None) -> Tensor:
        """An output of the last run, valid until the next. With `out`, a copy in that tensor."""
        port = self._outputs.find(key)
        with self._lock:
            if self._results is None:
                raise Error(f"{port} has no value, since no run has just finished; call run first")
            result = Tensor(self._results[port.index])
            if out is None:
                return result
            return Tensor(borrowed(port.info, out, "output", written=True)).copyfrom(result)

    def get_output_shapes(self) -> list[Shape]:
        """The shapes that the inputs lead to. Only inputs with open dimensions need be set."""
        with self._lock:
            if self._results is not None and not self._changed:
                return [self._results[port.index].shape for port in self._outputs]
            if self._signature.others:
                self._choose_entry([self._known_shape(port) for port in self._inputs])
            if self._late:
                raise Error(f"the shape of {self._late[0]} depends on the data; call run first")
            shapes = [self._known_shape(port) for port in self._inputs]
            bind = partial(self._entry.bind_shapes, shapes)
            if self.state is None:
                bind()
            else:
                self._entry.with_state(self.state, shapes, bind, commit=False)
            return [self._entry.output_shape(port.index) for port in self._outputs]

    def get_input_index(self, name: str) -> int:
        return self._inputs.find(name).index

    def get_output_index(self, name: str) -> int:
        return self._outputs.find(name).index

    def get_input_names(self) -> list[str]:
        return [port.info.name for port in self._inputs]

    def get_output_names(self) -> list[str]:
        return [port.info.name for port in self._outputs]

    def get_num_inputs(self) -> int:
        return len(self._inputs)

    def get_num_outputs(self) -> int:
        return len(self._outputs)

    def _functions(self) -> Mapping[str, Function]:
        return {name: getattr(self, name) for name in self.EXPORTED}

    def _checked(self, key: Key, value: object) -> tuple[_Port | str, Buffer]:
        if isinstance(key, str) and key not in self._inputs.by_name:
            if key in self._weights:
                return key, self._weights.checked(key, value)
            self._weights.refuse_other_layout(key)
        port = self._inputs.find(key)
        array = typed(port.info, value)
        self._signature.check_input(port.index, array.shape)
        return port, array

    def _bind(self, port: _Port, array: Buffer, *, lent: bool = False) -> None:
        port.bind(array, lent=lent)
        self._prepared, self._changed = False, True

    def _known_shape(self, port: _Port) -> Shape:
        if port.array is not None:
            return port.array.shape
        if all(isinstance(size, int) for size in port.info.shape):
            return cast(Shape, port.info.shape)
        raise Error(f"{port} has open dimensions and is not set; call set_input first")

    def _choose_entry(self, shapes: Sequence[Shape]) -> Entry:
        """Switches to the function for these ranks, if inputs declare none."""
        if (signature := self._signature.for_shapes(shapes)) is not self._entry.signature:
            if signature not in self._entries:
                self._entries[signature] = self._entry.like(signature)
            self._entry = self._entries[signature]
            self._late = [self._outputs[index] for index in self._entry.late_outputs]
            for port in (x for x in self._outputs if not x.lent):
                port.bind(None)
        return self._entry

    def _invoke(self) -> dict[int, Buffer]:
        if not self._prepared:
            self._prepare()
        for port in self._late:
            self._entry.bind_output(port.index, port.array)
        self._entry.invoke()
        return self._with_late_results() if self._late else self._early_results

    def _input_arrays(self) -> list[Buffer]:
        arrays = [port.array for port in self._inputs if port.array is not None]
        if len(arrays) < len(self._inputs):
            unset = [port.info.name for port in self._inputs if port.array is None]
            raise Error(f"input {some_of(unset)} is not set; call set_input before run")
        return arrays

    def _prepare(self) -> None:
        """Do the checks and the placing that stay valid until another tensor is bound."""
        arrays = self._input_arrays()
        entry = self._choose_entry([array.shape for array in arrays])
        entry.bind_shapes([array.shape for array in arrays])
        entry.bind_inputs(arrays)
        self._early_results = {i: self._place(self._outputs[i]) for i in entry.early_outputs}
        self._refuse_overlaps()
        self._prepared = True

    def _place(self, port: _Port) -> Buffer:
        shape = self._entry.output_shape(port.index)
        array = port.array if port.lent else None
        if array is None:
            # Make a new array, since the caller may have bound the old one as an input.
            array = self._entry.new_output(port.index)
            port.bind(array)
        elif array.shape != shape:
            raise Error(
                f"{port} will have the shape {list(shape)}, but the tensor bound to it has "
                f"{list(array.shape)}; bind one of the shape that get_output_shapes gives"
            )
        self._entry.bind_output(port.index, array)
        return array

    def _refuse_overlaps(self) -> None:
        """Only read-only inputs may share memory. One sweep in address order finds any other."""
        ports = [port for port in self._inputs + self._outputs if port.end > port.start]
        furthest: _Port | None = None
        furthest_written: _Port | None = None
        for port in sorted(ports, key=operator.attrgetter("start")):
            written = port.role == "output" or port.info.written
            rival = furthest if written else furthest_written
            if rival is not None and port.start < rival.end:
                raise _overlap(port, rival) if written else _overlap(rival, port)
            if furthest is None or port.end > furthest.end:
                furthest = port
            if written:
                furthest_written = port

    def _with_late_results(self) -> dict[int, Buffer]:
        results = dict(self._early_results)
        for port in self._late:
            if port.array is None:
                results[port.index] = self._entry.copy_output(port.index)
            else:
                shape = self._entry.output_shape(port.index)
                results[port.index] = prefix(port.array, shape)
        return results
