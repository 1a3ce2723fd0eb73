"""Lets a tuning log override the cost model, in the free choices of a kernel's schedule.

A record in the log holds one kernel's choices, and is stale if they no longer suit that kernel. A
pass wraps its rewrite of a kernel in `with_choices`, and a rule asks `choose` for each choice.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field, fields, is_dataclass
from functools import lru_cache
from typing import Any, ClassVar, Generic, TypeAlias, TypeVar, cast

from tilewright.dialects.tir import Expr, Kernel
from tilewright.errors import Error
from tilewright.runtime.program.listing import as_declared

T = TypeVar("T")
Config: TypeAlias = dict[str, Any]
"""A kernel's choices by name, as a tuning log stores them."""
ALGORITHM = "winograd"
"""The choice that is made before the others, and decides which others there are."""
# Fields of statements that a kernel's digest leaves out. Stored logs hold digests, and so would no
# longer apply if a new field were counted.
_HINTS = frozenset({"in_memory"})


class Space(ABC, Generic[T]):
    """The values that one choice can take. Each is a dataclass of numbers and flags, or `None`."""

    name: ClassVar[str]
    kind: ClassVar[type[Any]]

    @abstractmethod
    def default(self) -> T: ...

    @abstractmethod
    def allows(self, value: T) -> bool: ...

    @abstractmethod
    def cost(self, value: T) -> float:
        """The cost model's estimate, in any unit."""

    @abstractmethod
    def steps(self, value: T) -> Iterator[T]:
        """Values that are one decision away. Some may not be allowed."""

    def decode(self, data: object) -> T:
        value: Any = None
        if data is not None or self.name != ALGORITHM:
            given = cast(dict[str, object], data) if isinstance(data, dict) else {}
            types = {x.name: getattr(x.type, "__name__", x.type) for x in fields(self.kind)}
            if {name: type(x).__name__ for name, x in given.items()} != types:
                raise Error(f"{self.name} must have the fields {', '.join(types)}")
            value = self.kind(**given)
        if not self.allows(value):
            raise Error(f"{value} does not suit it")
        return value


def encode(value: Any) -> dict[str, Any] | None:
    return None if value is None else asdict(value)


@lru_cache(maxsize=1024)
def digest(kernel: Kernel) -> str:
    """Of a kernel's buffers, loops and arithmetic, but not its name. The same in every process."""
    numbers: dict[Expr, int] = {}
    parts: list[object] = []

    def visit(x: Any) -> object:
        if isinstance(x, tuple):
            return [visit(item) for item in cast(tuple[Any, ...], x)]
        if isinstance(x, Expr) and x in numbers:
            return f"#{numbers[x]}"
        if not is_dataclass(x) or "symbolic" in type(x).__module__:
            return x
        names = (f.name for f in fields(x) if f.name not in _HINTS)
        own = [type(x).__name__, *(visit(getattr(x, name)) for name in names)]
        if not isinstance(x, Expr):
            return own
        parts.append(own)  # A node that is shared is written once.
        return f"#{numbers.setdefault(x, len(numbers))}"

    parts.append(visit((kernel.params, kernel.body)))
    return hashlib.blake2b(as_declared(repr(parts)).encode(), digest_size=12).hexdigest()


@dataclass(frozen=True)
class Decision:
    space: Space[Any]
    value: Any


@dataclass
class _Attempt:
    config: Config
    decisions: dict[str, Decision] = field(default_factory=dict[str, Decision])


class Choices:
    """The records for one compile, and what became of them. Kernels go by their `digest`."""

    def __init__(self, records: Mapping[str, Sequence[Config]] | None = None) -> None:
        self.records = {key: list(configs) for key, configs in (records or {}).items()}
        """The best first. One that turns out stale is removed."""
        self.decisions: dict[str, dict[str, Decision]] = {}
        """Of each kernel that was scheduled and has a choice."""
        self.applied: set[str] = set()
        self.stale: list[str] = []
        self.level = ""
        """In a compile for several CPU levels, the current one's target. It starts each key."""
        self._algorithms: dict[str, dict[str, Decision]] = {}
        self._origins: dict[str, str] = {}

    @contextmanager
    def in_force(self) -> Generator[None]:
        token = _CHOICES.set(self)
        try:
            yield
        finally:
            _CHOICES.reset(token)

    def key(self, kernel: Kernel) -> str:
        """A kernel that an algorithm wrote goes by the one that it replaced."""
        return self._origins.get(own := self.level + digest(kernel), own)

    def config(self, key: str) -> Config:
        return {name: encode(x.value) for name, x in self.decisions.get(key, {}).items()}

    def inherit(self, old: Kernel, new: Kernel) -> None:
        self._origins[self.level + digest(new)] = self.key(old)

    def rewrite(self, kernel: Kernel, change: Callable[[], T], algorithm: bool) -> T:
        key = self.key(kernel)
        earlier = {} if algorithm else self._algorithms.get(key, {})
        chosen = encode(earlier[ALGORITHM].value) if earlier else None
        # Tiles that were measured inside one algorithm say nothing about another.
        records = [x for x in self.records.get(key, ()) if algorithm or x.get(ALGORITHM) == chosen]
        for record in (*records, None):
            # A record that names no algorithm was measured when the kernel had only the plain one.
            attempt = _Attempt({ALGORITHM: None} | record if record else {})
            token = _ATTEMPT.set(attempt)
            try:
                result = change()
                unknown = attempt.config.keys() - attempt.decisions.keys() - {ALGORITHM}
                if unknown and not algorithm:
                    raise Error(f"it has no choice {min(unknown)!r}")
            except Error as error:
                if record is None:
                    raise
                self.records[key].remove(record)
                self.stale.append(f"{kernel.name}: {error}")
                continue
            finally:
                _ATTEMPT.reset(token)
            if algorithm:
                self._algorithms[key] = attempt.decisions
            elif earlier or attempt.decisions:
                self.decisions[key] = earlier | attempt.decisions
                self.applied.update(() if record is None else [key])
            return result
        raise AssertionError("the default is never stale")


_CHOICES: ContextVar[Choices | None] = ContextVar("choices", default=None)
_ATTEMPT: ContextVar[_Attempt | None] = ContextVar("attempt", default=None)


def with_choices(kernel: Kernel, change: Callable[[], T], *, algorithm: bool = False) -> T:
    """Rewrite a kernel under the best of its records that is not stale, if it has any."""
    choices = _CHOICES.get()
    return choices.rewrite(kernel, change, algorithm) if choices else change()


def replaces(old: Kernel, new: Kernel) -> None:
    """The choices inside `new` belong to the record of `old`."""
    if choices := _CHOICES.get():
        choices.inherit(old, new)


def choose(space: Space[T]) -> T:
    if (attempt := _ATTEMPT.get()) is None:
        return space.default()
    name = space.name if space.name == ALGORITHM else f"{space.name}.{len(attempt.decisions)}"
    value = space.decode(attempt.config[name]) if name in attempt.config else space.default()
    attempt.decisions[name] = Decision(space, value)
    return value


def enter_level(target: str) -> None:
    """From now on in this compile, only the records of one of its CPU levels apply."""
    if choices := _CHOICES.get():
        choices.level = target
