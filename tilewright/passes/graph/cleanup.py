"""Dead code, common subexpressions and inlining."""

from collections import ChainMap
from collections.abc import Hashable, Iterator, MutableMapping
from itertools import takewhile

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.traits import Pure

from tilewright.dialects import relax, tir
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import DimsAttr, within
from tilewright.dialects.relax.kernels import substituted
from tilewright.dialects.relax.structure import all_symbols, bare_symbols, bound_symbols
from tilewright.dialects.symbolic import Dim
from tilewright.errors import Error
from tilewright.passes.graph.rewriting import functions


class EliminateDeadCode(ModulePass):
    """Erases the operations whose results nothing uses, and the kernels that only they called."""

    name = "relax-dce"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        with relax.KernelTable(op):
            for function in functions(op):
                relax.erase_unused(function)


def _merge_equal(block: Block, seen: MutableMapping[Hashable, Operation]) -> None:
    for op in list(block.ops):
        for region in op.regions:
            _merge_equal(region.block, ChainMap({}, seen))
        # Each part of a join has to be written to that join's memory.
        if op.has_trait(Pure) and not any(map(relax.join_of, op.results)):
            key = (
                type(op),
                tuple(op.operands),
                frozenset(op.properties.items()),
                tuple(op.result_types),
            )
            if (earlier := seen.setdefault(key, op)) is not op:
                Rewriter.replace_op(op, (), earlier.results)


class EliminateCommonSubexpressions(ModulePass):
    """Replaces an operation by an earlier one with the same operands and properties."""

    name = "relax-cse"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for function in functions(op):
            _merge_equal(function.body.block, {})


def retype(op: Operation, dims: dict[str, Dim], kernels: relax.KernelTable) -> None:
    """Replace dimensions in an operation's properties and types."""
    if isinstance(op, relax.CallTirOp) and not op.dims.data:
        op.dims = DimsAttr(tuple(map(sym.var, kernels.kernel_of(op).symbols)))
    op.properties = {name: substituted(value, dims) for name, value in op.properties.items()}
    for value in (*op.results, *(x for region in op.regions for x in region.block.args)):
        Rewriter.replace_value_with_new_type(value, substituted(value.type, dims))


def _inline(
    call: relax.CallOp, callee: relax.FuncOp, names: tir.Names, kernels: relax.KernelTable
) -> None:
    body = callee.body.clone().block
    own = {name for op in body.ops for name in all_symbols(op)}
    dims: dict[str, Dim] = {name: sym.var(names.fresh(name)) for name in sorted(own)}
    pairs = [
        pair
        for argument, operand in zip(body.args, call.inputs, strict=True)
        for pair in zip(relax.shape_of(argument), relax.shape_of(operand), strict=True)
    ]
    dims |= {name: given for wanted, given in reversed(pairs) if (name := sym.name_of(wanted))}
    if any(sym.substitute(wanted, dims) != given for wanted, given in pairs):
        raise Error(f"the shapes in a call of @{call.callee.data} do not match its arguments")
    for op in list(body.walk()):
        retype(op, dims, kernels)
    end = body.last_op
    assert end is not None
    Rewriter.inline_block(body, InsertPoint.before(call), call.inputs)
    results = [
        _as_declared(x, result, call) for x, result in zip(end.operands, call.outputs, strict=True)
    ]
    Rewriter.erase_op(end)
    Rewriter.replace_op(call, (), results)


def _bound_before(op: Operation) -> Iterator[str]:
    if (block := op.parent) is not None:
        yield from bare_symbols(block.args)
        for earlier in takewhile(lambda other: other is not op, block.ops):
            yield from bound_symbols(earlier)
    if (outer := op.parent_op()) is not None and not isinstance(outer, relax.FuncOp):
        yield from _bound_before(outer)


def _as_declared(value: SSAValue, result: SSAValue, call: relax.CallOp) -> SSAValue:
    """A returned value under the type that the call gave it, whose new names this binds."""
    if value.type == result.type:
        return value
    pairs = [
        pair
        for pair in zip(relax.shape_of(result), relax.shape_of(value), strict=True)
        if pair[0] != pair[1]
    ]
    if any(sym.name_of(declared) in (None, *_bound_before(call)) for declared, _ in pairs):
        raise Error(
            f"@{call.callee.data} returns {value.type}, but a call of it declares {result.type}"
        )
    let = relax.LetOp.make(symbols=[a for a, _ in pairs], values=[b for _, b in pairs])
    view = relax.ViewOp.make([value], [result.type])
    Rewriter.insert_op([let, view], InsertPoint.before(call))
    return view.result


class InlineFunctions(ModulePass):
    """Replaces each `relax.call` by the body that it calls. Every function stays an entry point."""

    name = "relax-inline"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        by_name = {function.sym_name.data: function for function in functions(op)}

        def flatten(function: relax.FuncOp, callers: tuple[str, ...]) -> None:
            if calls := [call for call in within(function) if isinstance(call, relax.CallOp)]:
                names = tir.Names(all_symbols(function))
                for call in calls:
                    if (name := call.callee.data) in callers:
                        raise Error(f"@{name} calls itself; use relax.loop instead of recursion")
                    flatten(by_name[name], (*callers, name))
                    _inline(call, by_name[name], names, relax.KernelTable(op))

        for name, function in by_name.items():
            flatten(function, (name,))
