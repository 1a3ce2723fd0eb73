"""From a graph of kernel calls to a host program whose tensors are memory."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from xdsl.context import Context
from xdsl.dialects.builtin import UNKNOWN_LOC, ModuleOp
from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter

from tilewright.dialects import relax, tir, vm
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import PlainOp, nodes_of
from tilewright.dialects.relax import Tensor, TensorType, shape_of, tensor_of
from tilewright.dialects.relax.structure import all_symbols, bare_symbols, bound_symbols, yielded
from tilewright.dialects.symbolic import Dim
from tilewright.errors import Error
from tilewright.passes.graph.rewriting import functions, producer
from tilewright.passes.lower.host_builder import HostBuilder
from tilewright.passes.lower.overwriting import can_overwrite
from tilewright.passes.lower.rooms import Rooms
from tilewright.passes.lower.threads import lifted

_TWINS: dict[type[Operation], type[PlainOp]] = {
    relax.ConstantOp: vm.ConstantOp,
    relax.ViewOp: vm.ReshapeTensorOp,
    relax.MatchCastOp: vm.MatchCastOp,
    relax.LetOp: vm.LetOp,
    relax.CheckOp: vm.CheckOp,
}


def _source(value: SSAValue) -> SSAValue:
    while view := producer(value, relax.ViewOp):
        value = view.source
    return value


def _made_in(value: SSAValue, block: Block | None) -> bool:
    return isinstance(value.owner, Operation) and value.owner.parent is block


def _append_of(written: SSAValue) -> relax.AppendOp | None:
    return user if isinstance(user := written.get_user_of_unique_use(), relax.AppendOp) else None


def _dims(values: Sequence[SSAValue]) -> list[Dim]:
    return [dim for value in values for dim in shape_of(value)]


def _counters(slot: int, kind: TensorType) -> list[PlainOp]:
    """A tensor of zeros. Its kernel leaves it so, and only new memory has to be cleared."""
    size = kind.data.nbytes
    storage = vm.AllocStorageOp.make((), [vm.StorageType()], slot=slot, size=size, zeroed=1)
    return [storage, vm.ViewStorageOp.make([storage.result], [kind])]


def free_slots(module: ModuleOp) -> Iterator[int]:
    used = (x.options["slot"] for x in module.walk() if isinstance(x, vm.AllocStorageOp))
    return count(max(used, default=-1) + 1)


class _Lowering(HostBuilder):
    def __init__(
        self, function: relax.FuncOp, slots: Iterator[int], kernels: Mapping[str, tir.FuncOp]
    ) -> None:
        block = Block(arg_types=function.body.block.arg_types)
        super().__init__(block, slots, tir.Names(all_symbols(function)))
        self.function, self.kernels = function, kernels
        # Kernels run one after another, so they can share counters of one size.
        self.counter_slots = defaultdict[tuple[int, Dim], int](slots.__next__)
        self.values: dict[SSAValue, SSAValue] = dict(
            zip(function.body.block.args, self.block.args, strict=True)
        )
        self.bound = set(bare_symbols(self.block.args))
        self.outputs: dict[int, SSAValue] = {}
        # A kernel writes straight into an output that is its result, or a view of all of it.
        self.direct: dict[SSAValue, tuple[int, SSAValue]] = {}
        self.written: set[tuple[int, SSAValue]] = set()
        self.first_state = len(function.returned) - len(function.states.data)
        self.sunk: dict[SSAValue, int] = {}
        """The results of branches that only become a state. Each branch sets that itself."""
        self.rooms = Rooms(function, self)
        for index, value in enumerate(function.returned):
            if value not in self.rooms.homes:
                self.aim(value, index, function.body.block)

    def aim(self, value: SSAValue, index: int, block: Block) -> None:
        """Note that what a block yields is to be a result of the function."""
        source, branch = _source(value), producer(value, relax.IfOp)
        if index >= self.first_state and branch and branch.parent is block and value.has_one_use():
            self.sunk[value] = index
            for inner in (region.block for region in branch.regions):
                self.aim(yielded(inner)[branch.outputs.index(value)], index, inner)
        elif _made_in(source, block) and tensor_of(value).size == tensor_of(source).size:
            self.direct.setdefault(source, (index, value))

    def knows(self, *dims: Dim) -> bool:
        return sym.variables(*dims) <= self.bound

    def restore(self, slots: Mapping[SSAValue, int]) -> None:
        """Let each value be what has been saved in its slot."""
        for value, slot in slots.items():
            self.values[value] = self.in_slot(slot, tensor_of(value), keep=True)

    def output(self, index: int, value: SSAValue) -> SSAValue:
        if index >= self.first_state:
            return self.add(vm.NextStateOp, (), [value.type], index=index - self.first_state).result
        self.outputs[index] = self.add(vm.AllocOutputOp, (), [value.type], index=index).result
        return self.outputs[index]

    def deliver(self, index: int, value: SSAValue) -> None:
        """Make a value a result of the function, unless it is already."""
        if (index, value) in self.written or value in self.sunk:
            return
        state, home = index - self.first_state, self.rooms.homes.get(value)
        if state >= 0 and (home.first if home else value) is self.function.state_arguments[state]:
            self.add(vm.KeepStateOp, index=state, shape=shape_of(value))
        elif state >= 0 and self.function.state_rooms[state] != 0:
            raise Error("a state with a room can be changed only by relax.append")
        else:
            self.add(vm.CopyOp, [self.tensor(value), self.output(index, value)])

    def tensor(self, value: SSAValue) -> SSAValue:
        if value in self.rooms.homes:
            raise Error("a tensor with a room can be read only through relax.with_room")
        if memory := producer(value, relax.WithRoomOp):
            return self.rooms.view(self.rooms.home(memory.source), tensor_of(value))
        return self.values[value]

    def successor(self, result: SSAValue) -> SSAValue | None:
        """The result of the only call that reads a tensor, if it can take that tensor's place."""
        call = result.get_user_of_unique_use()
        if not isinstance(call, relax.CallTirOp) or not _made_in(result, call.parent):
            return None
        later = call.outputs[-1]
        if later.type != result.type or relax.join_of(later) or _append_of(later):
            return None
        kernel = tir.read_kernel(self.kernels[call.callee.data])
        return later if can_overwrite(kernel, call.operands.index(result)) else None

    def allocate(self, result: SSAValue) -> SSAValue:
        if result not in self.values:
            sharing = [result]
            while later := self.successor(sharing[-1]):
                sharing.append(later)
            self.values.update(dict.fromkeys(sharing, self.place(sharing[-1])))
        return self.values[result]

    def place(self, result: SSAValue) -> SSAValue:
        if join := relax.join_of(result):
            return self.allocate(join.result)
        if append := _append_of(result):
            return self.rooms.view(self.rooms.home(append.past), tensor_of(result))
        index, value = self.direct.get(result, (0, None))
        if value is None or not self.knows(*shape_of(value)):
            return self.add(vm.AllocTensorOp, (), [result.type]).result
        self.written.add((index, value))
        if (output := self.output(index, value)).type == result.type:
            return output
        return self.add(vm.ReshapeTensorOp, [output], [result.type]).result

    def call(self, op: relax.CallTirOp) -> list[SSAValue]:
        for append in filter(None, map(_append_of, op.outputs)):
            self.rooms.make_room(self.rooms.home(append.past), append.start.data, append.end.data)
        operands = [*map(self.tensor, op.operands)]
        params = tir.read_kernel(self.kernels[op.callee.data]).params[len(operands) :]
        results: list[SSAValue] = []
        for position, (param, result) in enumerate(zip(params, op.outputs, strict=True)):
            if param.scope == "counters":
                tensor = tensor_of(result)
                ops = _counters(self.counter_slots[position, tensor.nbytes], TensorType(tensor))
                self.block.add_ops(ops)
                results += ops[-1].results
            else:
                results.append(self.allocate(result))
        self.add(vm.CallOp, [*operands, *results], callee=op.callee.data, dims=op.dims.data)
        return results

    def lower(self, block: Block) -> None:
        """Lower a block into the current one."""
        for op in list(block.ops)[:-1]:
            self.location = op.location
            results: Sequence[SSAValue] = ()
            if isinstance(op, relax.CallTirOp):
                results = self.call(op)
            elif isinstance(op, relax.DrawOp):
                results = [self.allocate(op.result)]
                self.add(vm.DrawOp, results)
            elif isinstance(op, relax.IfOp):
                self.branch(op)
            elif isinstance(op, relax.LoopOp):
                self.loop(op)
            elif type(op) in _TWINS and isinstance(op, PlainOp):
                operands = [*map(self.tensor, op.operands)]
                results = self.add(
                    _TWINS[type(op)], operands, op.result_types, **op.options
                ).results
            elif not isinstance(op, relax.AppendOp | relax.WithRoomOp | relax.JoinOp):
                raise Error(
                    f"{op.name} cannot be lowered; run relax-inline and relax-legalize first"
                )
            self.values.update(zip(op.results, results))
            self.bound.update(bound_symbols(op))

    def branch(self, op: relax.IfOp) -> None:
        moved = (x for x in op.outputs if x not in self.sunk and x not in self.rooms.homes)
        slots: dict[SSAValue, int] = {x: next(self.slots) for x in moved}
        regions: list[Region] = []
        for source in op.regions:
            with self.nested() as region:
                self.lower(source.block)
                self.location = op.location
                for value, result in zip(yielded(source.block), op.outputs, strict=True):
                    if result in slots:
                        self.save(self.tensor(value), slots[result])
                    elif result in self.sunk:
                        self.deliver(self.sunk[result], value)
                    else:
                        self.rooms.require_same(value, result)
                    self.let(shape_of(result), shape_of(value))
            regions.append(region)
        self.add(vm.IfOp, regions=regions, condition=op.condition.data)
        self.restore(slots)

    def stack(self, value: SSAValue, result: SSAValue, slot: int, index: Dim, node: str) -> None:
        """Append one turn's value to a loop's stacked result."""
        for declared, dim in zip(shape_of(result)[1:], shape_of(value), strict=True):
            if declared != dim:
                same = sym.maximum(sym.equal(index, 0), sym.equal(declared, dim))
                message = (f"{node}: a stacked output changed a dimension from ", " to ", "")
                self.add(vm.CheckOp, condition=same, message=message, values=(declared, dim))
        self.let(shape_of(result)[1:], shape_of(value))
        tensor = tensor_of(value)
        row = self.in_slot(slot, tensor, keep=True, offset=index * tensor.nbytes)
        self.add(vm.CopyOp, [value, row])

    def loop(self, op: relax.LoopOp) -> None:
        body, index, carried = op.body.block, op.index.data, len(op.inputs)
        slots = {n: next(self.slots) for n, x in enumerate(op.outputs) if x not in self.rooms.homes}
        copied = [n for n in slots if n < carried]
        going = sym.var(self.names.fresh("going"))
        dims = _dims(body.args)
        for n in copied:
            self.save(self.tensor(op.inputs[n]), slots[n])
        for value, argument in zip(op.inputs, body.args, strict=True):
            if (home := self.rooms.homes.get(argument)) and home.first is argument:
                self.rooms.move_in(home, self.tensor(value))
        unset = [d for x in op.outputs[carried:] for d in shape_of(x)[1:] if not self.knows(d)]
        self.let([index, going, *dims, *unset], [0, 1, *_dims(op.inputs), *[0] * len(unset)])
        self.bound.update(sym.variables(index, *dims))

        outer, self.block = self.block, Block()
        self.restore({body.args[n]: slots[n] for n in copied})
        self.lower(body)
        for value, argument in zip(yielded(body), body.args):
            self.rooms.require_same(value, argument)
        values = {n: self.tensor(yielded(body)[n]) for n in slots}
        self.location = op.location
        for n in range(carried, len(op.outputs)):
            self.stack(
                values[n], op.outputs[n], slots[n], index, ", ".join(nodes_of(op)) or op.name
            )
        changed = [n for n in copied if yielded(body)[n] is not body.args[n]]
        # A body may swap its carried tensors, so copy those aside before any slot is overwritten.
        for n in (n for n in changed if _source(yielded(body)[n]) in body.args):
            spare = self.add(vm.AllocTensorOp, (), [values[n].type]).result
            self.add(vm.CopyOp, [values[n], spare])
            values[n] = spare
        for n in changed:
            self.save(values[n], slots[n])
        end = body.last_op
        assert isinstance(end, relax.YieldOp)
        goes_on = 1 - sym.equal(end.condition.data, 0)
        self.let([index, going, *dims], [index + 1, goes_on, *_dims(yielded(body)[:carried])])
        turn, self.block = self.block, outer
        condition = sym.minimum(going, sym.maximum(op.limit.data - index, 0))
        self.add(vm.WhileOp, regions=[Region(turn)], condition=condition)

        counts = dict.fromkeys(shape_of(x)[0] for x in op.outputs[carried:])
        lengths = [count for count in counts if not self.knows(count)]
        self.let([*_dims(op.outputs[:carried]), *lengths], [*dims, *[index] * len(lengths)])
        self.restore({op.outputs[n]: slot for n, slot in slots.items()})

    def run(self) -> vm.FuncOp:
        self.rooms.bind_states()
        self.lower(self.function.body.block)
        for index, value in enumerate(self.function.returned):
            owner = value.owner
            self.location = owner.location if isinstance(owner, Operation) else UNKNOWN_LOC
            self.deliver(index, value)
        self.add(vm.ReturnOp, [self.outputs[index] for index in range(self.first_state)])
        return vm.FuncOp.make(regions=[Region(self.block)], **self.function.options)


class LowerToVm(ModulePass):
    """Makes each graph a host program, whose kernels write into tensors that it allocates."""

    name = "vm-lower"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        slots = free_slots(op)
        kernels = {x.sym_name.data: x for x in op.ops if isinstance(x, tir.FuncOp)}
        for function in functions(op):
            Rewriter.replace_op(function, _Lowering(function, slots, kernels).run())


class ExposeKernels(ModulePass):
    """Wraps each kernel that nothing calls in a host function of its name, for `tw.build`."""

    name = "vm-expose-kernels"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        called = {x.callee.data for x in op.walk() if isinstance(x, relax.CallTirOp | vm.CallOp)}
        names = tir.Names(
            x.sym_name.data for x in op.ops if isinstance(x, tir.FuncOp | relax.FuncOp | vm.FuncOp)
        )
        slots = free_slots(op)
        for func in [
            x for x in op.ops if isinstance(x, tir.FuncOp) and x.sym_name.data not in called
        ]:
            kernel = tir.read_kernel(func)
            whole = lifted(replace(kernel, name=names.fresh(f"{kernel.name}_kernel")))
            types = [TensorType(Tensor(param.shape, param.dtype)) for param in whole.params]
            block = Block(arg_types=types[: len(kernel.params)])
            if unknown := set(kernel.symbols) - set(bare_symbols(block.args)):
                raise Error(
                    f"@{kernel.name} needs a parameter that has {min(unknown)} as a dimension"
                )
            tensors: list[SSAValue] = [*block.args]
            for param, kind in list(zip(whole.params, types))[len(kernel.params) :]:
                counts = param.scope == "counters"
                ops = (
                    _counters(next(slots), kind) if counts else [vm.AllocTensorOp.make((), [kind])]
                )
                block.add_ops(ops)
                tensors += ops[-1].results
            block.add_ops([vm.CallOp.make(tensors, callee=whole.name), vm.ReturnOp.make()])
            labels = [param.name for param in kernel.params]
            entry = vm.FuncOp.make(
                regions=[Region(block)], sym_name=kernel.name, input_names=labels
            )
            renamed = tir.write_kernel(whole, as_tree=tir.keeps_trees(op))
            Rewriter.replace_op(func, [renamed, entry])
