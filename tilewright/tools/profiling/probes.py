"""Small programs that measure a machine's limits, by only computing or only reading memory.

Each takes one empty input, `sizes`, whose shape `[turns, rows, 0]` says how much to do. Its last
kernel is the one to time.
"""

from collections.abc import Callable, Generator
from contextlib import contextmanager

import numpy as np
import onnx
from onnx import helper, numpy_helper
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from tilewright import dtypes
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym
from tilewright.dialects.relax.kernels import define_kernel
from tilewright.dialects.symbolic import Dim
from tilewright.dialects.tir import Buffer, Expr, KernelBuilder, expr
from tilewright.passes.cpu.prefetch import page_streams
from tilewright.target import Target

GROWTH = 2.0**-20
"""The factor in `multiply_adds`, small enough that its sums stay finite."""

_TURNS, _ROWS = sym.var("turns"), sym.var("rows")
_SIZES = relax.Tensor((_TURNS, _ROWS, 0), "float32")
_GPU_THREADS, _GPU_BLOCKS_PER_CORE = 256, 8
_READ_VECTORS = 8  # In a turn of the loop that reads memory, from all its streams together.
_GPU_STREAMS = 4


class _Team:
    """Writes loops in which every thread of a target keeps `chains` separate sums in registers."""

    def __init__(self, target: Target, dtype: str, chains: int) -> None:
        self._gpu, self._dtype, self._chains = bool(target.gpu), dtype, chains
        self._lanes = 1 if self._gpu else target.vector_bytes // dtypes.itemsize(dtype)
        self.tasks = target.cores * (_GPU_BLOCKS_PER_CORE if self._gpu else 1)
        self.width = _GPU_THREADS if self._gpu else self._lanes
        self.sums = relax.Tensor((self.tasks, chains, self.width), dtype)

    @contextmanager
    def threads(self, b: KernelBuilder) -> Generator[tuple[Dim, Dim]]:
        """A loop over the threads. Yields the task, and on a GPU the thread within its block."""
        if self._gpu:
            with (
                b.loop("task", self.tasks, "blocks", self.width) as task,
                b.loop("thread", self.width, "threads") as thread,
            ):
                yield task, thread
        else:
            with b.loop("task", self.tasks, "parallel") as task:
                yield task, 0

    @contextmanager
    def registers(self, b: KernelBuilder) -> Generator[tuple[Dim, Dim]]:
        """A loop over one thread's sums. Yields the sum's number and the vector lane."""
        with b.loop("chain", self._chains, "unrolled") as chain:
            if self._gpu:
                yield chain, 0
            else:
                with b.loop("lane", self._lanes, "vectorized", self._lanes) as lane:
                    yield chain, lane

    def accumulate(
        self, b: KernelBuilder, out: Buffer, term: Callable[[Expr, tuple[Dim, ...]], Expr]
    ) -> None:
        """A sum starts at its chain's number, and adds `term(sum, (task, row, chain, place))`."""
        with self.threads(b) as (task, thread):
            sums = b.alloc("sums", self._dtype, (self._chains, self._lanes))
            with self.registers(b) as at:
                b.store(sums, at, expr.index(at[0]))  # LLVM would merge chains that start alike.
            with b.loop("turn", _TURNS), b.loop("row", _ROWS) as row, self.registers(b) as at:
                b.store(sums, at, term(sums[at], (task, row, at[0], thread + at[1])), "add")
            with self.registers(b) as at:
                b.store(out, (task, at[0], thread + at[1]), sums[at])


def _program(*steps: tuple[Callable[..., None], relax.Tensor]) -> ModuleOp:
    """Each step is a kernel `define(builder, out, sizes, *earlier results)`, and its result."""
    module, block = ModuleOp([]), Block(arg_types=[relax.TensorType(_SIZES)])
    values: list[SSAValue] = list(block.args)
    with relax.KernelTable(module) as kernels:
        for define, result in steps:
            kernel = define_kernel("probe", list(map(relax.tensor_of, values)), [result], define)
            block.add_op(call := kernels.call(kernel, values))
            values += call.outputs
        block.add_op(relax.ReturnOp.make(values[-1:]))
        main = relax.FuncOp.make(regions=[Region(block)], sym_name="main", input_names=["sizes"])
        module.body.block.add_op(main)
    return module


def multiply_adds(target: Target, dtype: str) -> ModuleOp:
    """Fused multiply-adds on as many registers as there are, so that none waits for another."""
    team = _Team(target, dtype, 8 if target.gpu else target.registers - 4)

    def define(b: KernelBuilder, out: Buffer, _: Buffer) -> None:
        team.accumulate(b, out, lambda value, _: value * GROWTH)

    return _program((define, team.sums))


def reads(target: Target) -> tuple[ModuleOp, int]:
    """Fills `rows` rows with ones, and sums them `turns` times. Also gives a row's bytes."""
    team = _Team(target, "float32", _READ_VECTORS)
    streams = _GPU_STREAMS if target.gpu else page_streams(target)
    vectors = _READ_VECTORS // streams
    table = relax.Tensor((team.tasks, streams, _ROWS, vectors, team.width), "float32")

    def index(task: Dim, row: Dim, chain: Dim, place: Dim) -> tuple[Dim, ...]:
        return task, chain // vectors, row, chain % vectors, place

    def fill(b: KernelBuilder, out: Buffer, _: Buffer) -> None:
        with (
            team.threads(b) as (task, thread),
            b.loop("row", _ROWS) as row,
            team.registers(b) as at,
        ):
            b.store(out, index(task, row, at[0], thread + at[1]), expr.const(1, "float32"))

    def read(b: KernelBuilder, out: Buffer, _: Buffer, data: Buffer) -> None:
        team.accumulate(b, out, lambda _, at: data[index(*at)])

    return _program((fill, table), (read, team.sums)), sym.constant_term(team.sums.nbytes)


def integer_product(size: int) -> onnx.ModelProto:
    """`x`, of `uint8[rows, size]`, times small weights: the easiest case for a dot product."""
    weights = np.random.default_rng(0).integers(-63, 64, (size, size), np.int8)
    graph = helper.make_graph(
        [helper.make_node("MatMulInteger", ["x", "w"], ["y"])],
        "probe",
        [helper.make_tensor_value_info("x", onnx.TensorProto.UINT8, ["rows", size])],
        [onnx.ValueInfoProto(name="y")],
        [numpy_helper.from_array(weights, "w")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)])
