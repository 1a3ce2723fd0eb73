"""A set of named functions: the base of compiled modules, executors and virtual machines."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any, NoReturn, TypeAlias, cast

from tilewright.errors import Error
from tilewright.runtime.arguments import flag, text
from tilewright.runtime.execution.timing import BenchmarkResult, measure
from tilewright.runtime.tensors.device import CPU, Device, usable

Function: TypeAlias = Callable[..., Any]


class FunctionSet(ABC):
    def __init__(self, device: Device = CPU) -> None:
        self.device = device
        """Where its functions run, unless they are told otherwise."""
        self._imports: list[FunctionSet] = []

    @abstractmethod
    def _functions(self) -> Mapping[str, Function]:
        """Built at each use: storing bound methods would make a cycle and keep weights alive."""

    @property
    def imports(self) -> tuple[FunctionSet, ...]:
        return tuple(self._imports)

    def import_module(self, module: FunctionSet) -> None:
        """Let `get_function(name, query_imports=True)` find the functions of another module."""
        if not isinstance(cast(object, module), FunctionSet):
            raise Error(f"cannot import a {type(module).__name__}; pass a module")
        if any(reached is self for reached in module._reachable()):
            raise Error("this import would make a cycle; import in one direction only")
        self._imports.append(module)

    def function_names(self) -> list[str]:
        return list(self._functions())

    def implements_function(self, name: str, query_imports: bool = False) -> bool:
        text(name, "a function's name")
        return any(name in module._functions() for module in self._searched(query_imports))

    def get_function(self, name: str, query_imports: bool = False) -> Function:
        """The function keeps all that it needs alive."""
        text(name, "a function's name")
        names: list[str] = []
        for module in self._searched(query_imports):
            functions = module._functions()
            if name in functions:
                return functions[name]
            names += functions
        if self.implements_function(name, query_imports=True):
            raise Error(
                f"the function {name!r} is in an imported module; use "
                f"get_function({name!r}, query_imports=True)"
            )
        raise Error(f"there is no function {name!r}; use one of {', '.join(dict.fromkeys(names))}")

    def __getitem__(self, name: str) -> Function:
        return self.get_function(name)

    def __contains__(self, name: str) -> bool:
        return self.implements_function(name)

    def __reduce__(self) -> NoReturn:
        raise Error(
            "native code cannot be pickled or copied; share this object, or pass the model to "
            "another process with export_library and tw.load_module"
        )

    def time_evaluator(
        self,
        name: str,
        device: Device | None = None,
        number: int = 10,
        repeat: int = 1,
        min_repeat_ms: float = 0,
    ) -> Callable[..., BenchmarkResult]:
        """A function that takes the same arguments as `self[name]`, and times it."""
        device = usable(self.device if device is None else device)
        # A GPU's work is timed by its own clock, even if the caller names the CPU.
        device = device if device.kind == "cuda" else usable(self.device)
        function = self[name]

        def evaluate(*arguments: object) -> BenchmarkResult:
            return measure(partial(function, *arguments), number, repeat, min_repeat_ms, device)

        return evaluate

    def _searched(self, query_imports: bool) -> Iterator[FunctionSet]:
        return self._reachable() if flag(query_imports, "query_imports") else iter([self])

    def _reachable(self) -> Iterator[FunctionSet]:
        yield self
        for module in self._imports:
            yield from module._reachable()
