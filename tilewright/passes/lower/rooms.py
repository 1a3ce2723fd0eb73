"""The memory of tensors that are appended to in place: a state's, or a slot for a loop's."""

from collections import defaultdict

from xdsl.ir import Block, Region, SSAValue

from tilewright.dialects import relax, vm
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import Tensor, shape_of, tensor_of
from tilewright.dialects.relax.states import Home, residents
from tilewright.dialects.symbolic import Dim
from tilewright.errors import Error
from tilewright.passes.lower.host_builder import HostBuilder


class Rooms:
    def __init__(self, function: relax.FuncOp, builder: HostBuilder) -> None:
        self.homes, self._b = residents(function), builder
        self._slots = defaultdict[Home, int](builder.slots.__next__)
        self._requests: set[tuple[Block, Dim, Dim, Dim]] = set()

    def home(self, value: SSAValue) -> Home:
        if value not in self.homes:
            raise Error("relax.append and relax.with_room need a tensor that has a room")
        return self.homes[value]

    def require_same(self, value: SSAValue, other: SSAValue) -> None:
        if self.homes.get(value) != self.homes.get(other):
            raise Error("a branch or a loop must hand on the same room on every path")

    def bind_states(self) -> None:
        for value, home in self.homes.items():
            if value is home.first and home.state is not None:
                self.make_room(home, length := shape_of(value)[home.axis], length)

    def move_in(self, home: Home, initial: SSAValue) -> None:
        """Starts a loop's tensor, with no spare positions."""
        self._b.save(initial, self._slots[home])
        self._b.let([home.room], [shape_of(initial)[home.axis]])

    def view(self, home: Home, tensor: Tensor) -> SSAValue:
        """Valid until the next `make_room`."""
        if home.state is None:
            return self._b.in_slot(self._slots[home], tensor, keep=True)
        return self._b.add(vm.ViewStateOp, (), [relax.TensorType(tensor)], index=home.state).result

    def make_room(self, home: Home, start: Dim, end: Dim) -> None:
        """All layers ask for the same positions, so the first one's request is enough."""
        b = self._b
        if (request := (b.block, home.room, start, end)) in self._requests:
            return
        self._requests.add(request)
        if home.state is not None:
            b.add(vm.MakeRoomOp, index=home.state, symbols=[home.room], start=start, end=end)
            return
        with b.nested() as grow:
            self._spread_out(home, 2 * end)
        b.add(vm.IfOp, regions=[grow, Region(Block())], condition=sym.maximum(end - home.room, 0))

    def _spread_out(self, home: Home, room: Dim) -> None:
        """Copies a loop's tensor aside, and then back a row at a time, with more room for each."""
        b, (shape, dtype) = self._b, tensor_of(home.first)
        rows, step = sym.product(shape[: home.axis]), sym.product(shape[home.axis + 1 :])
        old, row = (sym.var(b.names.fresh(name)) for name in ("old_room", "row"))
        whole, before = Tensor((rows, home.room, step), dtype), Tensor((old, step), dtype)
        slot, aside = self._slots[home], next(b.slots)
        b.save(b.in_slot(slot, whole, keep=True), aside)
        b.let([old, home.room, row], [home.room, room, 0])
        b.in_slot(slot, whole, keep=False)
        with b.nested() as turn:
            pitch = Tensor((home.room, step), dtype).nbytes
            source = b.in_slot(aside, before, keep=True, offset=row * before.nbytes)
            b.add(vm.CopyOp, [source, b.in_slot(slot, before, keep=True, offset=row * pitch)])
            b.let([row], [row + 1])
        b.add(vm.WhileOp, regions=[turn], condition=rows - row)
