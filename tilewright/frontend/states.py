"""Declares pairs of an input and an output to be states, and finds how each grows."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue
from xdsl.rewriter import InsertPoint, Rewriter

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.attributes import within
from tilewright.dialects.relax import shape_of, tensor_of
from tilewright.dialects.relax.structure import NO_AXIS, yielded
from tilewright.dialects.symbolic import Dim
from tilewright.errors import Error
from tilewright.frontend.signature import InputShapes

_MERGED_DECODER_INPUT = "use_cache_branch"
"""Optimum adds it when it merges a decoder's two graphs into the branches of one `If`."""


def _definitions(function: relax.FuncOp) -> dict[str, list[Dim]]:
    """The values that each dimension of a `let`, a branch or a loop may take."""
    pairs: list[tuple[Dim, Dim]] = []

    def flow(targets: Sequence[SSAValue], sources: Sequence[SSAValue]) -> None:
        pairs.extend(x for a, b in zip(targets, sources) for x in zip(shape_of(a), shape_of(b)))

    for op in within(function):
        if isinstance(op, relax.LetOp):
            pairs += zip(op.symbols.data, op.values.data)
        elif isinstance(op, relax.IfOp):
            for region in op.regions:
                flow(op.outputs, yielded(region.block))
        elif isinstance(op, relax.LoopOp):
            flow(op.body.block.args, op.inputs)
            flow(op.body.block.args, yielded(op.body.block))
            flow(op.outputs, op.body.block.args)
    found = defaultdict[str, list[Dim]](list)
    for target, value in pairs:
        if (name := sym.name_of(target)) and target != value:
            found[name].append(value)
    return found


def _sources(dim: Dim, definitions: Mapping[str, list[Dim]]) -> Iterator[Dim]:
    """An expression, and all those that it may be computed from."""
    seen, waiting = {dim}, [dim]
    while waiting:
        yield (dim := waiting.pop())
        new = {x for name in sym.variables(dim) for x in definitions.get(name, ())} - seen
        seen |= new
        waiting += new


def _grows(before: Dim, after: Dim, definitions: Mapping[str, list[Dim]]) -> bool:
    """Whether `after` follows from `before` as `past + new` does, and unlike a broadcast."""

    def follows(dim: Dim) -> bool:
        return any(own in sym.variables(x) for x in _sources(dim, definitions))

    def at(dim: Dim, past: int, others: int) -> int:
        sizes = {x: past if follows(sym.var(x)) else others for x in sym.variables(dim)}
        return sym.constant_term(sym.substitute(dim, sizes))

    def adds(dim: Dim) -> bool:
        many = sym.OPEN_SIZE  # For `past + new // 2`, to which a `new` of 1 adds nothing.
        return at(dim, 0, 1) > 0 or 0 < at(dim, 0, many) < at(dim, 2 * many, many)

    own = sym.name_of(before)
    sources = _sources(after, definitions) if own else ()
    return any(follows(x) and adds(x) for x in sources)


def _keep_in_place_of_nothing(argument: SSAValue, result: SSAValue) -> None:
    """In a merged decoder, later steps give an empty constant for what they leave alone.

    Any other model means what it says: that the state is now empty.
    """
    if not isinstance(branch := result.owner, relax.IfOp) or not result.has_one_use():
        return
    pairs = zip(shape_of(argument), shape_of(result))
    fits, position = all(a == b or sym.name_of(b) for a, b in pairs), branch.results.index(result)
    for end in (region.block.ops.last for region in branch.regions):
        if end and isinstance((given := end.operands[position]).owner, relax.ConstantOp):
            end.operands[position] = argument if fits and shape_of(given)[:1] == (0,) else given


def _position(role: str, name: str, names: Sequence[str]) -> int:
    if name not in names:
        likely = ", ".join(map(repr, get_close_matches(name, names, 3, 0)))
        raise Error(f"states names the {role} {name!r}, but there is none; did you mean {likely}?")
    return names.index(name)


def _axis(function: relax.FuncOp, definitions: Mapping[str, list[Dim]], i: int, o: int) -> int:
    """Checks that output `o` can be input `i` of the next run, and returns its growing axis."""
    before, after = tensor_of(function.body.block.args[i]), tensor_of(function.returned[o])
    name, output = function.input_names.data[i], function.output_names.data[o]
    dims = list(zip(before.shape, after.shape))
    if (
        (before.dtype, before.rank) != (after.dtype, after.rank)
        or any(a != b and not sym.variables(a, b) for a, b in dims)
        or (function.squeezed.data and function.squeezed.data[o] != 0)
    ):
        raise Error(
            f"input {name!r} and output {output!r} cannot be one state, since one is <{before}> "
            f"and the other <{after}>; pair tensors of one type, and leave open an axis that grows"
        )
    for axis, (a, b) in enumerate(dims):
        if isinstance(a, int) and a != b:
            message = f"axis {axis} of output {output!r} is ", f", but state {name!r} has {a}"
            check = relax.CheckOp.make(condition=sym.equal(a, b), message=message, values=[b])
            Rewriter.insert_op(check, InsertPoint.before(function.body.block.ops.last or check))
    axes = [axis for axis, (a, b) in enumerate(dims) if _grows(a, b, definitions)]
    if not axes and _MERGED_DECODER_INPUT in function.input_names.data:
        _keep_in_place_of_nothing(function.body.block.args[i], function.returned[o])
    return axes[-1] if axes else NO_AXIS


def _expanded(states: Mapping[str, str], inputs: Sequence[str]) -> dict[str, str]:
    """A `*` in an input's name matches any text, which takes the place of the output's `*`."""
    pairs: dict[str, str] = {}
    for name, output in states.items():
        head, star, tail = name.partition("*")
        pattern = re.compile(f"{re.escape(head)}(.*){re.escape(tail)}", re.DOTALL)
        matches = (
            filter(None, map(pattern.fullmatch, inputs)) if star and name not in inputs else ()
        )
        pairs |= {x[0]: output.replace("*", x[1], 1) for x in matches} or {name: output}
    return pairs


def fixed_by_outputs(module: ModuleOp, states: Mapping[str, str]) -> InputShapes:
    """The shapes of the states that leave a dimension open which their outputs fix.

    onnxruntime-genai's builder does that with the depth of a head.
    """
    main = next(op for op in module.ops if isinstance(op, relax.FuncOp))
    before = dict(zip(main.input_names.data, map(shape_of, main.body.block.args)))
    after = dict(zip(main.output_names.data, map(shape_of, main.returned)))
    shapes: dict[str, list[int | str | None]] = {}
    for name, output in _expanded(states, main.input_names.data).items():
        dims = list(zip(before.get(name, ()), after.get(output, ())))
        fixed = [b if isinstance(b, int) and not isinstance(a, int) else a for a, b in dims]
        if len(fixed) == len(before.get(name, ())) and fixed != [a for a, _ in dims]:
            shapes[name] = [d if isinstance(d, int) else sym.name_of(d) for d in fixed]
    return shapes


def declare_states(module: ModuleOp, states: Mapping[str, str]) -> None:
    """Moves the states to the end of the main function's arguments and results, in their order."""
    graphs = {x.sym_name.data: x for x in module.ops if isinstance(x, relax.FuncOp)}
    if (function := graphs.get("main")) is None or function.states.data or function.weights.data:
        raise Error("states need a graph @main that takes no states or weights yet; leave them out")
    names, outputs = function.input_names.data, function.output_names.data
    states = _expanded(states, names)
    taken = [_position("input", name, names) for name in states]
    given = [_position("output", name, outputs) for name in states.values()]
    definitions = _definitions(function)
    axes = [_axis(function, definitions, i, o) for i, o in zip(taken, given)]
    taken = [*(n for n in range(len(names)) if n not in taken), *taken]
    given = [*(n for n in range(len(outputs)) if n not in given), *given]

    old = function.body.detach_block(0)
    assert old.last_op is not None
    Rewriter.replace_op(old.last_op, relax.ReturnOp.make([yielded(old)[n] for n in given]))
    block = Block(arg_types=[old.arg_types[n] for n in taken])
    arguments = [block.args[taken.index(n)] for n in range(len(taken))]
    Rewriter.inline_block(old, InsertPoint.at_end(block), arguments)
    options: dict[str, Any] = function.options | {
        "input_names": [names[n] for n in taken],
        "output_names": [outputs[n] for n in given],
        "squeezed": [function.squeezed.data[n] for n in given if function.squeezed.data],
        "states": axes,
    }
    Rewriter.replace_op(function, relax.FuncOp.make(regions=[Region(block)], **options))
