"""The tensors that a function carries from one run to the next.

A run reads one table of addresses and shapes, and writes another. They trade places once the run
has succeeded, so a run costs no work for each tensor, and a failed one leaves the first as it was.
"""

from __future__ import annotations

import ctypes
import itertools
import math
import threading
import weakref
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeVar, cast

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.arguments import whole
from tilewright.runtime.execution.state_memory import Rows, new_block, room_for
from tilewright.runtime.host.interrupts import postponing_ctrl_c
from tilewright.runtime.host.memory import address
from tilewright.runtime.native import abi
from tilewright.runtime.program.program import Function, StateInfo, TensorInfo, first_size
from tilewright.runtime.tensors.buffers import Buffer, on_host, start_of
from tilewright.runtime.tensors.cuda.memory import OutOfMemory
from tilewright.runtime.tensors.device import Device
from tilewright.runtime.tensors.signature import Shape, check_shape, typed
from tilewright.runtime.tensors.weights import some_of

T = TypeVar("T")


def _serve(owner: weakref.ref[State], raised: list[BaseException]) -> Generator[None, int]:
    """A `twi_make_room`. It is a generator for the reason that `SignalPoll` gives."""
    while True:
        try:
            while True:
                request = abi.State.from_address((yield))
                made = cast(State, owner()).make_room(request.index, request.kept, request.size)
                request.granted = made
        except GeneratorExit:
            return
        except BaseException as error:
            raised.append(error)


class State:
    """What `lib.new_state` returns. Threads that use one state take turns."""

    def __init__(
        self, function: Function, device: Device, values: Mapping[str, object] | None = None
    ) -> None:
        self.function, self.device = function, device
        self._infos = infos = function.states
        self._indices = {info.name: index for index, info in enumerate(infos)}
        self._lock = threading.RLock()
        starts = [0, *itertools.accumulate(len(info.shape) for info in infos)]
        self._spans = [slice(*ends) for ends in itertools.pairwise(starts)]
        self._lengths = np.array(
            [start + x.axis for start, x in zip(starts, infos) if x.axis is not None], np.intp
        )
        self._dims = np.zeros((2, starts[-1]), np.int64)
        self._tables = tuple((abi.Held * len(infos))() for _ in range(2))
        for table, dims in zip(self._tables, self._dims):
            for held, start in zip(table, starts):
                held.shape = address(dims) + 8 * start
        self._storages = (abi.Storage * (2 * len(infos)))()
        self._blocks: list[Buffer | None] = [None] * (2 * len(infos))
        self._raised: list[BaseException] = []
        next(requests := _serve(weakref.ref(self), self._raised))
        self._callback = abi.MakeRoom(requests.send)
        shared = ctypes.addressof(self._storages), ctypes.cast(self._callback, ctypes.c_void_p)
        now, later = map(ctypes.addressof, self._tables)
        self._natives = abi.State(now, later, *shared), abi.State(later, now, *shared)
        self._turn = 0
        """Which table is the present one."""
        self._undo: list[Callable[[], None]] = []
        self._has_memory: Callable[[int], bool] | None = None
        self._unsized = list(range(len(infos)))
        """The tensors that have no memory yet. They are zeros, which the first run gives a size."""
        self._sizes: dict[str, int] = {}
        """The open dimensions that the initial values have settled."""
        self._rooms: dict[str, int] = {}
        if values is not None:
            self._start_from(values)

    @property
    def length(self) -> int:
        """The size of the longest growing axis, or 0 if none grows."""
        with self._lock:
            return int(self._dims[self._turn, self._lengths].max(initial=0))

    def truncate(self, length: int) -> None:
        """Keep the first `length` positions of each growing axis. Other tensors do not change."""
        with self._lock, postponing_ctrl_c():
            if not self._lengths.size:
                raise Error("no axis of this state grows, so it cannot be cut back; use reset")
            if not 0 <= (length := whole(length, "length")) <= self.length:
                raise Error(f"cannot cut a state back to {length}; pass from 0 to {self.length}")
            for index, info in enumerate(self._infos):
                if info.axis is None or (shape := self.shape(index))[info.axis] <= length:
                    continue
                if not info.room and index not in self._unsized:  # Its rows have to close up.
                    self._set(index, np.take(self[info.name], range(length), info.axis))
                else:
                    self._dims[self._turn, self._spans[index].start + info.axis] = length
                if isinstance(name := info.shape[info.axis], str) and name in self._sizes:
                    self._sizes[name] = min(length, shape[info.axis])

    def reset(self) -> None:
        """Make it as `lib.new_state()` would, and free its memory."""
        with self._lock, postponing_ctrl_c():
            self._sizes, self._rooms = {}, {}
            self._drop(list(range(len(self._infos))))

    def copy(self) -> State:
        """A state with the same values, which then goes its own way."""
        twin = State(self.function, self.device)
        with self._lock:
            twin._unsized, twin._sizes = list(self._unsized), dict(self._sizes)
            twin._rooms = dict(self._rooms)
            for index in sorted({*range(len(self._infos))} - {*self._unsized}):
                rows, length = twin._allocate(index, self.shape(index))
                rows.copy_from(self._rows(index), length)
        return twin

    def keys(self) -> Iterator[str]:
        """Allows `dict(state)`. It leaves out a tensor whose shape the first run has yet to tell,
        since `new_state` would take the 0 in that shape for its size."""
        with self._lock:
            waiting = {index for index in self._unsized if self._lacks_a_size(self._infos[index])}
        return (name for name, index in self._indices.items() if index not in waiting)

    __iter__ = keys

    def __getitem__(self, name: str) -> Array:
        """A copy of one tensor. A dimension that only the first run will tell is 0 until then."""
        index = self._index(name)
        info, dtype = self._infos[index], dtypes.to_numpy(self._infos[index].dtype)
        with self._lock:
            if index in self._unsized:
                sizes = (
                    d if isinstance(d, int) else self._sizes.get(str(d), 0) for d in info.shape
                )
                return np.zeros(tuple(sizes), dtype)
            shape = self.shape(index)
            return self._rows(index).read(shape, _layout(info, shape)[1], dtype)

    def __reduce__(self) -> str:
        raise Error("a state cannot be pickled; use its copy(), or save dict(state) for new_state")

    def __repr__(self) -> str:
        return f"<tw.State of {len(self._infos)} tensors on {self.device}, length {self.length}>"

    # The rest is for the runtime.

    def advance(
        self,
        shapes: Sequence[Shape],
        run: Callable[[], T],
        has_memory: Callable[[int], bool],
        *,
        commit: bool = True,
    ) -> T:
        """Call `run`, and then take on the values that it wrote. `shapes` are its inputs'."""
        with self._lock:
            try:
                self._has_memory = has_memory
                if self._unsized:
                    self._give_sizes(shapes)
                result = run()
                if commit:
                    self._turn, self._undo = 1 - self._turn, []
                return result
            except Error:
                if self._raised:  # Such as Ctrl-C, while native code was asking for room.
                    raise self._raised.pop() from None
                raise
            finally:
                self._has_memory = None
                self._raised.clear()
                if self._undo:
                    self._roll_back()

    @property
    def address(self) -> int:
        """Of the `twi_state` for the next run."""
        return ctypes.addressof(self._natives[self._turn])

    def held(self, index: int) -> abi.Held:
        return self._tables[self._turn][index]

    def shape(self, index: int) -> Shape:
        return tuple(self._dims[self._turn, self._spans[index]].tolist())

    def shapes(self) -> list[Shape]:
        return [self.shape(index) for index in range(len(self._infos))]

    def addresses(self) -> list[int]:
        return [held.data for held in self._tables[self._turn]]

    def set_next(self, index: int, start: int, shape: Sequence[int]) -> None:
        self._tables[1 - self._turn][index].data = start
        self._dims[1 - self._turn, self._spans[index]] = shape

    def spare(self, index: int) -> abi.Storage:
        """The one of a tensor's two blocks that does not hold its present value."""
        return self._storages[self._block_index(index) ^ 1]

    def make_room(self, index: int, kept: int, size: int) -> bool:
        """As `twi_make_room` in abi.h. False if there is no memory."""
        try:
            if room := self._infos[index].room:
                group = [n for n, info in enumerate(self._infos) if info.room == room]
                if size > self.held(index).room:
                    self._grow(group, size)
                for member in group:
                    self._save(member, kept, size)
            else:
                self._require_memory(size)
                self._install(
                    self._block_index(index) ^ 1, new_block(size + size // 4, self.device)
                )
        except (MemoryError, OutOfMemory):
            return False
        return True

    def _index(self, name: object) -> int:
        if not isinstance(name, str) or name not in self._indices:
            raise Error(f"there is no state {name!r}; use one of {some_of(list(self._indices))}")
        return self._indices[name]

    def _lacks_a_size(self, info: StateInfo) -> bool:
        fixed = (dim for axis, dim in enumerate(info.shape) if axis != info.axis)
        return any(not isinstance(dim, int) and dim not in self._sizes for dim in fixed)

    def _start_from(self, values: Mapping[str, object]) -> None:
        if not isinstance(cast(object, values), Mapping):
            raise Error(
                f"the initial values must be a dictionary, not a {type(values).__name__}; its keys "
                f"are among {some_of(list(self._indices))}"
            )
        for name, value in values.items():
            info = self._infos[index := self._index(name)]
            plain = TensorInfo(name, info.dtype, info.shape)
            array = on_host(typed(plain, value, "state")).astype(info.dtype, copy=False)
            check_shape(plain, array.shape, "state")
            for dim, size in zip(info.shape, array.shape):
                if isinstance(dim, str) and self._sizes.setdefault(dim, size) != size:
                    raise Error(
                        f"dimension '{dim}' is {size} in state '{name}', but {self._sizes[dim]} "
                        "in another initial value; pass equal sizes"
                    )
            self._set(index, array)
            self._unsized.remove(index)

    def _give_sizes(self, shapes: Sequence[Shape]) -> None:
        for described, given in zip(self.function.inputs, shapes):
            check_shape(described, given)
        self._undo.append(partial(self._drop, unsized := self._unsized))
        self._unsized = []
        for index in unsized:
            info, shape = self._infos[index], list[int]()
            for axis, dim in enumerate(info.shape):
                size = self._sizes.get(str(dim)) if isinstance(dim, str) else None
                size = first_size(self.function, info, axis) if size is None else size
                shape.append(size if isinstance(size, int) else shapes[size[0]][size[1]])
            self._set(index, np.broadcast_to(np.zeros((), dtypes.to_numpy(info.dtype)), shape))

    def _drop(self, indices: list[int]) -> None:
        self._unsized = indices
        for index in indices:
            self._dims[:, self._spans[index]] = 0
            self._install(2 * index, None)
            self._install(2 * index + 1, None)

    def _set(self, index: int, array: Array) -> None:
        rows, length = self._allocate(index, array.shape)
        rows.write(array, length)

    def _allocate(self, index: int, shape: Shape) -> tuple[Rows, int]:
        """Give a tensor a shape and new memory. Returns that, and the positions that it fills."""
        info = self._infos[index]
        count, length, step = _layout(info, shape)
        room = length
        if info.room:
            room = self._rooms.setdefault(info.room, length and room_for(length, 0, self.device))
        try:
            self._require_memory(count * length * step)
            rows = Rows(new_block(count * room * step, self.device), count, room, step)
        except MemoryError:
            raise Error(
                f"there is no memory for state '{info.name}' of shape {list(shape)}; use smaller "
                "inputs, or fewer states"
            ) from None
        self._dims[self._turn, self._spans[index]] = shape
        self._move_to(index, rows)
        return rows, length

    def _move_to(self, index: int, rows: Rows) -> None:
        self._install(2 * index, rows.block)
        self._install(2 * index + 1, None)
        for table in self._tables:
            table[index].data, table[index].room = start_of(rows.block), rows.room

    def _install(self, position: int, block: Buffer | None) -> None:
        place = (None, 0) if block is None else (start_of(block), block.nbytes)
        self._storages[position], self._blocks[position] = abi.Storage(*place), block

    def _block_index(self, index: int) -> int:
        return 2 * index + (self._storages[2 * index].data != self.held(index).data)

    def _rows(self, index: int) -> Rows:
        info, block = self._infos[index], self._blocks[self._block_index(index)]
        count, length, step = _layout(info, self.shape(index))
        assert block is not None
        return Rows(block, count, self.held(index).room if info.room else length, step)

    def _require_memory(self, size: int) -> None:
        if size < 0 or (self._has_memory and not self._has_memory(size)):
            raise MemoryError

    def _grow(self, group: Sequence[int], length: int) -> None:
        """All blocks come first, so that none moves unless all can. Each old one is freed as soon
        as it is copied, so on the CPU the memory in use rises by only one tensor."""
        position = sum(rows.count * rows.step for rows in map(self._rows, group))
        self._require_memory((length - self.held(group[0]).room) * position)
        room = room_for(length, min(self._rows(index).step for index in group), self.device)
        try:
            grown = [self._rows(index).like(room, self.device) for index in group]
        except (MemoryError, OutOfMemory):  # Even unused address space may be limited.
            grown = [self._rows(index).like(room := length, self.device) for index in group]
        with postponing_ctrl_c():
            self._rooms[self._infos[group[0]].room] = room
            for index, rows in zip(group, grown):
                rows.copy_from(self._rows(index), self.held(index).room)
                self._move_to(index, rows)

    def _save(self, index: int, start: int, end: int) -> None:
        """Keep those positions of the present value that the run may overwrite."""
        held = _layout(self._infos[index], self.shape(index))[1]
        if (count := min(end, held) - start) > 0:
            saved = (rows := self._rows(index)).like(count, self.device)
            saved.copy_from(rows, count, start=start)
            self._undo.append(lambda: self._rows(index).copy_from(saved, count, to=start))

    def _roll_back(self) -> None:
        with postponing_ctrl_c():
            while self._undo:
                self._undo.pop()()


def _layout(info: StateInfo, shape: Shape) -> tuple[int, int, int]:
    """A tensor's rows, the positions in each, and the bytes of a position."""
    itemsize = dtypes.itemsize(info.dtype)
    if info.axis is None:
        return 1, 1, math.prod(shape) * itemsize
    before, after = shape[: info.axis], shape[info.axis + 1 :]
    return math.prod(before), shape[info.axis], math.prod(after) * itemsize
