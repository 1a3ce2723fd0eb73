"""The rules of a `tir.func` that no single operation can check."""

from collections.abc import Sequence

from xdsl.ir import Region, SSAValue
from xdsl.utils.exceptions import VerifyException

from tilewright.dialects import symbolic as sym
from tilewright.dialects.symbolic import Ranges
from tilewright.dialects.tir import expr, ops
from tilewright.dialects.tir.stmt import (
    TEAM,
    Alloc,
    Barrier,
    Block,
    For,
    Kernel,
    Stmt,
    Store,
    allocations,
    bodies,
    is_parallel,
    reads,
    variables_of,
    walk,
)

# Every turn of an unrolled loop is emitted, so a long one would stall the compiler.
_UNROLLED = 1024
# The most lanes in a vector. LLVM stalls or aborts on much longer ones.
_LANES = 1024


def verify_kernel(kernel: Kernel) -> None:
    _check_body(kernel.body, {}, top=True)
    if local := [param.name for param in kernel.params if param.scope == "local"]:
        raise VerifyException(f"parameter '{local[0]}' cannot be local")


def verify_load_order(
    region: Region, sources: dict[SSAValue, frozenset[SSAValue]], stale: set[SSAValue]
) -> None:
    """Refuses a store to a buffer between a load from it and the use of the loaded value.

    A tree has no place for such a value: it loads in the statement that uses the result.
    """
    for op in region.block.ops:
        if not stale.isdisjoint(op.operands):
            raise VerifyException(
                f"{op.name} uses a value that was loaded before a store to the same buffer; "
                "keep it in a local buffer instead"
            )
        if op.results:
            own = [op.buffer] if isinstance(op, ops.LoadOp) else []
            sources[op.results[0]] = frozenset(own).union(
                *(sources.get(x, ()) for x in op.operands)
            )
        elif written := {inner.buffer for inner in op.walk() if isinstance(inner, ops.StoreOp)}:
            stale.update(value for value, buffers in sources.items() if buffers & written)
        for inner in op.regions:
            verify_load_order(inner, {}, stale)


def _check_bound(stmt: Stmt, ranges: Ranges) -> None:
    unknown = (name for name in variables_of(stmt) if name not in ranges and name != TEAM)
    if free := [name for name in unknown if name[:1] == "%"]:
        raise VerifyException(f"{min(free)} is not the variable of an enclosing loop or block")


def _check_body(body: Sequence[Stmt], ranges: Ranges, top: bool = False) -> None:
    for stmt in body:
        _check_bound(stmt, ranges)
        own: Ranges = {}
        if isinstance(stmt, Alloc):
            if stmt.buffer.scope not in ("local", *expr.SHARED) and not top:
                raise VerifyException(f"buffer '{stmt.buffer.name}' is nested, so must be local")
        elif isinstance(stmt, Block):
            _check_block(stmt)
            own = stmt.ranges
        elif isinstance(stmt, For):
            _check_loop(stmt, ranges)
            own = {stmt.name: stmt.extent}
        if TEAM in own:
            raise VerifyException(f"{TEAM} is the size of the team; name the loop otherwise")
        if clash := own.keys() & ranges.keys():
            raise VerifyException(f"{min(clash)} is already the variable of an enclosing loop")
        for inner in bodies(stmt):
            _check_body(inner, {**ranges, **own})


def _check_block(block: Block) -> None:
    store, written = block.store, sym.variables(*expr.dims_of(block.store.target))
    for axis in block.axes:
        if axis.reduce and store.combiner is None:
            raise VerifyException(f"block '{block.name}' reduces {axis.name} without a combiner")
        if axis.reduce == (axis.name in written) and axis.extent != 1:
            must = "must not" if axis.reduce else "must"
            raise VerifyException(f"the store of block '{block.name}' {must} mention {axis.name}")
    if store.target.children:
        raise VerifyException(f"block '{block.name}' stores at a computed index; use loops")
    for load in reads([store]):
        if load.buffer == store.buffer and (store.combiner or load.indices != store.indices):
            raise VerifyException(
                f"block '{block.name}' reads an element that another of its points writes; "
                "use loops, which have an order"
            )


def _check_loop(loop: For, ranges: Ranges) -> None:
    if loop.kind == "unrolled" and not (isinstance(loop.extent, int) and loop.extent <= _UNROLLED):
        raise VerifyException(
            f"unrolled loop {loop.name} needs a constant extent up to {_UNROLLED}"
        )
    if loop.kind == "parallel":
        _check_parallel(loop)
    elif loop.kind == "vectorized":
        _check_vectorized(loop, ranges)


def _check_parallel(loop: For) -> None:
    """Refuses obvious races, such as `a[i + 1] = a[i]`. It does not prove that there is none."""
    if is_parallel(loop.body):
        raise VerifyException(f"parallel loop {loop.name} contains another")
    inside = walk(loop.body)
    if any(isinstance(stmt, Barrier) for stmt in inside):
        raise VerifyException(f"parallel loop {loop.name} contains a barrier")
    own = set(allocations(loop.body))
    targets = [x.target for x in inside if isinstance(x, Store) and x.buffer not in own]
    accesses = [x for x in (*targets, *reads(loop.body)) if not x.children]
    for target in targets:
        if target.buffer.scope == "local":
            raise VerifyException(
                f"parallel loop {loop.name} writes '{target.buffer.name}', a thread's own buffer"
            )
        if target.children or (step := sym.stride(target.offset, loop.name)) is None:
            continue
        same = (x for x in accesses if x.buffer == target.buffer)
        turns = (sym.exact_quotient(x.offset - target.offset, step) for x in same)
        always = any(isinstance(x, Store) and x.target is target for x in loop.body)
        if (step == 0 and always and loop.extent not in (0, 1)) or any(
            isinstance(n, int) and 0 < abs(n) < sym.bounds(loop.extent)[1] for n in turns
        ):
            raise VerifyException(
                f"parallel loop {loop.name} carries a dependence through '{target.buffer.name}'"
            )


def _check_vectorized(loop: For, ranges: Ranges) -> None:
    if loop.lanes > _LANES:
        raise VerifyException(f"loop {loop.name} has more than {_LANES} lanes; split it")
    if loop.lanes < 1 or not sym.nonnegative(loop.lanes - loop.extent, ranges):
        raise VerifyException(f"loop {loop.name} may be longer than its {loop.lanes} lanes")
    stores = [stmt for stmt in loop.body if isinstance(stmt, Store)]
    if len(stores) < len(loop.body):
        raise VerifyException(f"vectorized loop {loop.name} may hold nothing but stores")
    for stmt in stores:
        read = [x for x in reads(stores) if x.buffer == stmt.buffer]
        # Two lanes may write the same element, and then one would miss the other's update.
        collide = stmt.target.children or (
            stmt.combiner and sym.stride(stmt.target.offset, loop.name) is None
        )
        if any(x.indices != stmt.indices for x in read) or (collide and (read or stmt.combiner)):
            raise VerifyException(
                f"vectorized loop {loop.name} carries a dependence through '{stmt.buffer.name}'"
            )
