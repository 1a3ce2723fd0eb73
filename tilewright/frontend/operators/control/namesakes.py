"""Lets a subgraph see dimensions of one name as equal. `building/ties.py` explains the terms."""

from collections.abc import Sequence

from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax import TensorType, shape_of, tensor_of
from tilewright.dialects.symbolic import Dim
from tilewright.frontend.building.node import Node, Value
from tilewright.frontend.building.non_tensors import NonTensor
from tilewright.frontend.building.ties import Substitution
from tilewright.frontend.model.ordering import reads
from tilewright.runtime.program.listing import as_declared


def _tensors_read(n: Node) -> dict[str, Value]:
    values = {name: n.scope.get(name) for name in reads(n.proto)}
    return {name: x for name, x in values.items() if not (x is None or isinstance(x, NonTensor))}


def _viewed(n: Node, x: Value, shape: Sequence[Dim]) -> Value:
    if (tensor := tensor_of(x).with_shape(shape)) == tensor_of(x):
        return x
    return n.add_op(relax.ViewOp.make([x], [TensorType(tensor)])).result


def retyped(n: Node, x: Value, tied: Substitution) -> Value:
    return _viewed(n, x, tensor_of(x).substitute(tied).shape)


def untied(n: Node, x: Value, like: Value, tied: Substitution) -> Value:
    """`x` with those dimensions of `like` from which its own differ only by the ties."""
    pairs = zip(shape_of(x), shape_of(like), strict=True)
    return _viewed(n, x, [b if a == sym.substitute(b, tied) else a for a, b in pairs])


def retyped_reads(n: Node, tied: Substitution) -> dict[str, Value]:
    """The tensors that a node and its subgraphs read, with the ties in their shapes."""
    return {name: retyped(n, x, tied) for name, x in _tensors_read(n).items()} if tied else {}


def check_ties(n: Node, tied: Substitution) -> None:
    for name, dim in tied.items():
        problem = (f"dimension {as_declared(name)!r} is ", dim, " in one input but ", sym.var(name))
        n.check(sym.equal(sym.var(name), dim), *problem, " in another, and must be equal here")


def ties_for_appending(n: Node, initial: Sequence[Value], carried: Sequence[Value]) -> Substitution:
    """Ties that may leave a loop's carried tensors changing along one axis only.

    Appending `[b~1, 1]` to `[b, t]` gives `[b~1, t + 1]`, since the latter may be empty. Such a
    tensor would be copied in every turn.
    """
    doubtful = set[str]()
    for before, inside in zip(map(shape_of, initial), map(shape_of, carried), strict=True):
        if len(changing := [a for a, b in zip(before, inside, strict=True) if a != b]) > 1:
            doubtful.update(map(as_declared, sym.variables(*changing)))
    doubtful &= set(map(as_declared, n.session.input_symbols))
    tensors = (*initial, *_tensors_read(n).values())
    names = sorted(sym.variables(*(dim for x in tensors for dim in shape_of(x))))
    first = {as_declared(name): name for name in reversed(names)}
    pairs = ((name, first[as_declared(name)]) for name in names if as_declared(name) in doubtful)
    return {name: sym.var(other) for name, other in pairs if name != other}
