"""`GraphModule` wraps an executor. It calls functions by name, so the executor may be remote."""

import json
from collections.abc import Callable, Mapping
from numbers import Integral
from typing import Any, Self, cast

from tilewright.errors import Error
from tilewright.runtime.execution.debug import Step
from tilewright.runtime.execution.executor import Key
from tilewright.runtime.execution.functions import Function, FunctionSet
from tilewright.runtime.execution.state import State
from tilewright.runtime.execution.timing import BenchmarkResult
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Shape
from tilewright.runtime.tensors.tensor import Tensor


def _pairs(key: Key | None, value: object, more: dict[str, object]) -> dict[Any, object]:
    """The arguments of `set_input(key, value, **more)` as one dictionary.

    Attention layers have inputs named `key` and `value`, so `key=a, value=b` sets those two,
    unless `a` is a name or an index: `key="x", value=b` sets the input `x`.
    """
    if key is None and isinstance(more.get("key"), str | int) and "value" in more:
        key, value = cast(Key, more.pop("key")), more.pop("value")
    if key is None:
        return more
    if not isinstance(cast(object, key), str) and not isinstance(key, Integral):
        raise Error(
            f"a {type(key).__name__} is not a name or an index; pass one and then the tensor, or "
            "a dictionary as **keywords"
        )
    if value is None and "value" in more:
        value = more.pop("value")
    return {key: value, **more}


class GraphModule:
    """Set inputs, run, and get outputs. Wraps `lib["default"](device)`."""

    _REQUIRED = "get_output"
    _MADE_BY = "lib['default'](device)"

    def __init__(self, module: FunctionSet) -> None:
        if not isinstance(cast(object, module), FunctionSet) or self._REQUIRED not in module:
            raise Error(
                f"a {type(self).__name__} cannot wrap this {type(module).__name__}; pass "
                f"{self._MADE_BY}"
            )
        self.module = module
        self._load_params = module["load_params"]
        self._set_input_zero_copy = module["set_input_zero_copy"]
        self._set_output_zero_copy = module["set_output_zero_copy"]
        self._run = module["run"]
        self._get_output: Callable[..., Tensor] = module["get_output"]

    @classmethod
    def create(cls, graph_json: str, code: FunctionSet, device: Device | None = None) -> Self:
        """From the parts of `graph_json, code, params = lib`. Follow with `set_input(**params)`."""
        try:
            matches = json.loads(graph_json) == json.loads(code["get_graph_json"]())
        except (LookupError, RecursionError, TypeError, ValueError):
            matches = False
        if not matches:
            raise Error(
                "the graph JSON does not describe this code; take both from the same "
                "`graph_json, code, params = lib`"
            )
        return cls(cls._executor(code, device))

    @staticmethod
    def _executor(code: FunctionSet, device: Device | None) -> FunctionSet:
        return code["default"](device)

    def __getitem__(self, name: str) -> Function:
        return self.module[name]

    def set_input(self, key: Key | None = None, value: object = None, /, **more: object) -> None:
        """Copy values to inputs or weights, given by name, by index or as keywords."""
        self._load_params(_pairs(key, value, more))

    def set_input_zero_copy(
        self, key: Key | None = None, value: object = None, /, **more: object
    ) -> None:
        """Have runs read inputs from the caller's memory, which the executor keeps alive."""
        for pair in _pairs(key, value, more).items():
            self._set_input_zero_copy(*pair)

    def set_output_zero_copy(
        self, key: Key | None = None, value: object = None, /, **more: object
    ) -> None:
        """Have runs write outputs to the caller's memory, which the executor keeps alive."""
        for pair in _pairs(key, value, more).items():
            self._set_output_zero_copy(*pair)

    def load_params(self, params: bytes | Mapping[str, object]) -> None:
        """Replace weights in this executor alone, from a dictionary or a saved one."""
        self._load_params(params)

    def run(self, /, **inputs: object) -> None:
        """Run once, after setting any inputs that are given."""
        if inputs:
            self._load_params(inputs)
        self._run()

    def get_output(self, index: Key, out: object = None) -> Tensor:
        """An output by index or name, valid until the next run. With `out`, it is copied there."""
        return self._get_output(index, out)

    def get_input(self, index: Key) -> Tensor:
        return self.module["get_input"](index)

    def get_state(self) -> State:
        """The state that runs update, if the module was compiled with `states`."""
        return self.module["get_state"]()

    def reset_state(self) -> None:
        """As `get_state().reset()`, but works on a server too."""
        self.module["reset_state"]()

    def get_output_shapes(self) -> list[Shape]:
        """Known before any run, once the inputs' shapes settle them."""
        return self.module["get_output_shapes"]()

    def get_input_index(self, name: str) -> int:
        return self.module["get_input_index"](name)

    def get_output_index(self, name: str) -> int:
        return self.module["get_output_index"](name)

    def get_input_names(self) -> list[str]:
        return self.module["get_input_names"]()

    def get_output_names(self) -> list[str]:
        return self.module["get_output_names"]()

    def get_num_inputs(self) -> int:
        return self.module["get_num_inputs"]()

    def get_num_outputs(self) -> int:
        return self.module["get_num_outputs"]()

    def benchmark(
        self,
        device: Device | None = None,
        *,
        repeat: int = 5,
        number: int = 5,
        min_repeat_ms: float = 0,
        **inputs: object,
    ) -> BenchmarkResult:
        """Time `repeat` batches of `number` runs, after setting any inputs that are given."""
        self._load_params(inputs)
        return self.module.time_evaluator("run", device, number, repeat, min_repeat_ms)()


class DebugGraphModule(GraphModule):
    """Also shows each kernel's time and results. Wraps `lib["debug_create"]("default", device)`."""

    _REQUIRED = "get_steps"
    _MADE_BY = "lib['debug_create']('default', device)"

    @staticmethod
    def _executor(code: FunctionSet, device: Device | None) -> FunctionSet:
        return code["debug_create"]("default", device)

    def get_steps(self) -> list[Step]:
        """The kernel calls of the last run, each with its time and copies of what it wrote."""
        return self.module["get_steps"]()

    def get_intermediates(self) -> dict[str, Tensor]:
        """Every tensor that the last run wrote, as `"STEP:KERNEL:OUTPUT"`."""
        return {
            f"{position}:{step.name}:{index}": tensor
            for position, step in enumerate(self.get_steps())
            for index, tensor in enumerate(step.outputs)
        }

    def profile(self, repeat: int = 10, **inputs: object) -> list[Step]:
        """The kernel calls with their median times, after setting any inputs that are given."""
        self._load_params(inputs)
        return self.module["profile"](repeat)


class CudaGraphModule(GraphModule):
    """Captures the launches once, and replays them. Wraps `lib["cuda_graph_create"](device)`."""

    _REQUIRED = "get_num_captures"
    _MADE_BY = "lib['cuda_graph_create'](device)"

    @staticmethod
    def _executor(code: FunctionSet, device: Device | None) -> FunctionSet:
        return code["cuda_graph_create"](device)

    def get_num_captures(self) -> int:
        """How many graphs it has captured. Once this stops growing, runs only replay."""
        return self.module["get_num_captures"]()
