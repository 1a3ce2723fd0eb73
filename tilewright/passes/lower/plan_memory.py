"""Places tensors in arenas, so that those which are never live together share memory.

All tensors whose sizes follow from the inputs' shapes share one arena, reserved before any kernel
runs. A size that only data can tell needs an arena that is reserved once the size is known.
"""

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from heapq import heappop, heappush
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import symbolic as sym
from tilewright.dialects import tir, vm
from tilewright.dialects.relax import tensor_of
from tilewright.dialects.relax.structure import (
    all_symbols,
    bare_symbols,
    bound_symbols,
    mentioned_symbols,
)
from tilewright.dialects.symbolic import Dim
from tilewright.passes.lower.to_vm import free_slots
from tilewright.runtime.host.memory import ALIGNMENT

# An open size is compared with only this many others of its slot, so that planning stays linear.
_SIZES_COMPARED = 16
# Among the operations that move up to one place, these follow the checks.
_ORDER: dict[type[Operation], int] = {vm.AllocOutputOp: 1, vm.NextStateOp: 2}


@dataclass(eq=False)
class _Lifetime:
    op: vm.AllocTensorOp
    start: int
    end: int

    @property
    def size(self) -> Dim:
        return sym.ceildiv(tensor_of(self.op.result).nbytes, ALIGNMENT) * ALIGNMENT


def _lifetimes(function: vm.FuncOp) -> dict[Operation, _Lifetime]:
    """From each allocation to the last use of it or of any view of it."""
    owners: dict[SSAValue, _Lifetime] = {}
    clock = count()

    def visit(block: Block) -> set[_Lifetime]:
        used: set[_Lifetime] = set()
        for op in block.ops:
            start = next(clock)
            mine = {owners[x] for x in op.operands if x in owners}
            # What a loop's body uses from outside has to last through every turn.
            mine.update(x for region in op.regions for x in visit(region.block) if x.start < start)
            end = next(clock)
            for lifetime in mine:
                lifetime.end = end
            used |= mine
            if isinstance(op, vm.AllocTensorOp):
                owners[op.result] = _Lifetime(op, start, end)
            elif isinstance(op, vm.ReshapeTensorOp) and op.source in owners:
                owners[op.result] = owners[op.source]
        return used

    visit(function.body.block)
    return {lifetime.op: lifetime for lifetime in owners.values()}


def _release(gaps: list[tuple[int, float]], begin: int, end: float) -> None:
    """Add a range to a sorted list of free ones, joined with those that it touches."""
    first = last = bisect_left(gaps, (begin, end))
    if first and gaps[first - 1][1] == begin:
        first -= 1
        begin = gaps[first][0]
    if last < len(gaps) and gaps[last][0] == end:
        end = gaps[last][1]
        last += 1
    gaps[first:last] = [(begin, end)]


def _pack_static(tensors: Sequence[_Lifetime]) -> tuple[dict[_Lifetime, Dim], int]:
    """Each tensor goes in the lowest gap that holds it, which is also likely to be in cache."""
    offsets: dict[_Lifetime, Dim] = {}
    gaps: list[tuple[int, float]] = [(0, math.inf)]
    busy: list[tuple[int, int, int]] = []
    top = 0
    for tensor in tensors:
        while busy and busy[0][0] <= tensor.start:
            _release(gaps, *heappop(busy)[1:])
        offsets[tensor] = 0
        if size := sym.constant_term(tensor.size):
            chosen = next(n for n, (begin, end) in enumerate(gaps) if end - begin >= size)
            begin, end = gaps[chosen]
            gaps[chosen : chosen + 1] = [(begin + size, end)] if begin + size < end else []
            heappush(busy, (tensor.end, begin, begin + size))
            offsets[tensor], top = begin, max(top, begin + size)
    return offsets, top


def _covers(size: Dim, other: Dim) -> bool:
    """A proof takes long, and hardly ever succeeds if `size` lacks a dimension of the other."""
    return sym.variables(other) <= sym.variables(size) and sym.nonnegative(size - other)


@dataclass
class _Slot:
    """A place for tensors of open size. It is as large as the largest of `sizes` at run time."""

    sizes: list[Dim]
    tenants: list[_Lifetime]

    def admit(self, tensor: _Lifetime, need: Dim) -> None:
        self.tenants.append(tensor)
        compared = self.sizes[-_SIZES_COMPARED:]
        if need not in self.sizes and not any(_covers(x, need) for x in compared):
            covered = [x for x in compared if _covers(need, x)]
            self.sizes = [*(x for x in self.sizes if x not in covered), need]


def _share_dynamic(tensors: Sequence[_Lifetime]) -> list[_Slot]:
    """Each tensor takes the smallest free slot that is likely to hold it, or else the largest."""
    slots: list[_Slot] = []
    busy: list[tuple[int, int, int]] = []
    free: list[tuple[int, int]] = []  # Estimated sizes and indices, in order.
    estimate = cache(sym.estimate)
    for tensor in tensors:
        while busy and busy[0][0] < tensor.start:
            insort(free, heappop(busy)[1:])
        likely = estimate(need := tensor_of(tensor.op.result).nbytes)
        if not free:
            free.append((0, len(slots)))
            slots.append(_Slot([], []))
        room, chosen = free.pop(min(bisect_left(free, (likely, 0)), len(free) - 1))
        slots[chosen].admit(tensor, need)
        heappush(busy, (tensor.end, max(room, likely), chosen))
    return slots


class _Planner:
    def __init__(self, function: vm.FuncOp, slots: Iterator[int]) -> None:
        self.function, self.slots = function, slots
        self.lifetimes = _lifetimes(function)
        self.names = tir.Names(all_symbols(function))
        self.assignments = Counter(bare_symbols(function.body.block.args))
        self.assignments.update(name for op in function.walk() for name in bound_symbols(op))
        self.groups: dict[Operation | Block, list[_Lifetime]] = defaultdict(list)
        self.early: dict[Operation | Block, list[Operation]] = defaultdict(list)

    def group(self, block: Block) -> set[str]:
        """Find the earliest place for each allocation and check, and return the dimensions set.

        That place is after the operation that sets its last dimension, or the block's start.
        """
        setters: dict[str, tuple[int, Operation | Block]] = {}
        for position, op in enumerate(list(block.ops)):
            needs = [setters[name] for name in mentioned_symbols(op) if name in setters]
            place = max(needs, key=lambda setter: setter[0], default=(-1, block))
            changed = set(bound_symbols(op)).union(*(self.group(r.block) for r in op.regions))
            # A `vm.let` of names that nothing else sets can move up too, and its users with it.
            is_name = isinstance(op, vm.LetOp) and all(self.assignments[x] == 1 for x in changed)
            if isinstance(op, vm.AllocTensorOp):
                lifetime = self.lifetimes[op]
                anchor = self.function.body.block if isinstance(lifetime.size, int) else place[1]
                self.groups[anchor].append(lifetime)
            elif is_name or isinstance(op, vm.CheckOp | vm.AllocOutputOp | vm.NextStateOp):
                self.early[place[1]].append(op)
            setters.update(dict.fromkeys(changed, place if is_name else (position, op)))
        return set(setters)

    def arena(self, tensors: Sequence[_Lifetime]) -> list[Operation]:
        offsets, top = _pack_static([x for x in tensors if isinstance(x.size, int)])
        ops: list[Operation] = []
        end: Dim = top
        for slot in _share_dynamic([x for x in tensors if x not in offsets]):
            offsets.update(dict.fromkeys(slot.tenants, start := end))
            for index, size in enumerate(slot.sizes):
                reach = start + sym.ceildiv(size, ALIGNMENT) * ALIGNMENT
                reach = sym.maximum(end, reach) if index else reach
                end = sym.var(self.names.fresh("offset"))
                ops.append(vm.LetOp.make(symbols=[end], values=[reach]))
        storage = vm.AllocStorageOp.make((), [vm.StorageType()], slot=next(self.slots), size=end)
        storage.location = max(tensors, key=lambda x: sym.estimate(x.size)).op.location
        for tensor, offset in offsets.items():
            view = vm.ViewStorageOp.make([storage.result], tensor.op.result_types, offset=offset)
            Rewriter.replace_op(tensor.op, view)
        return [*ops, storage]

    def run(self) -> None:
        self.group(self.function.body.block)
        for anchor in dict.fromkeys([*self.early, *self.groups]):
            # Checks go first: they explain a bad size better than a failed allocation would.
            ops = sorted(self.early[anchor], key=lambda op: _ORDER.get(type(op), 0))
            for op in ops:
                op.detach()
            ops += self.arena(self.groups[anchor]) if self.groups[anchor] else []
            if isinstance(anchor, Block):
                Rewriter.insert_op(ops, InsertPoint.at_start(anchor))
            else:
                Rewriter.insert_op(ops, InsertPoint.after(anchor))


class PlanMemory(ModulePass):
    """Gives each tensor a place in an arena, by liveness, and moves checks as early as it can."""

    name = "vm-plan-memory"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        slots = free_slots(op)
        for function in (x for x in op.ops if isinstance(x, vm.FuncOp)):
            _Planner(function, slots).run()
