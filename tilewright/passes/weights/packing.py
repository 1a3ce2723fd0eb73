"""One copy of the weights for several CPU levels, and the kernels that pack it for each level.

Each level's passes fold the model's weights into forms of their own: panels as wide as its vectors,
say, or Winograd's transform. Going back from those forms, the first that all levels have in common
is the one to store. The folds after it become a function that runs when the library is loaded.
"""

from collections.abc import Sequence, Set
from dataclasses import replace

from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block, Region, SSAValue

from tilewright import dtypes
from tilewright.dialects import relax, tir
from tilewright.dialects.relax.constants import Weight
from tilewright.dialects.relax.kernels import define_kernel
from tilewright.dialects.relax.tensor import type_of
from tilewright.dialects.tir import expr
from tilewright.passes.graph.fold_constants import derived_name
from tilewright.passes.graph.folds import Constant, Fold, Folds
from tilewright.passes.weights.narrowing import LEAST_BYTES, is_exact


def _history(folds: Folds, wanted: Sequence[Constant], known: Set[Constant]) -> list[Constant]:
    """The wanted constants, each after those that it is made from, going back to known ones."""
    found: dict[Constant, None] = {}

    def visit(constant: Constant) -> None:
        if constant not in found:
            if constant in folds.maker and constant not in known:
                for source in folds.maker[constant].inputs:
                    visit(source)
            found[constant] = None

    for constant in wanted:
        visit(constant)
    return list(found)


def _widening(narrow: relax.Tensor, wide: relax.Tensor) -> tir.Kernel:
    def define(k: tir.KernelBuilder, out: tir.Buffer, x: tir.Buffer) -> None:
        k.block(out, lambda *at: expr.cast(x[at], wide.dtype))  # pyright: ignore[reportUnknownLambdaType, reportUnknownArgumentType]

    return define_kernel("widen", [narrow], [wide], define)


class StoredWeights:
    """Given the weights that each level's code reads, chooses those that the library stores."""

    def __init__(self, folds: Folds, levels: Sequence[Sequence[Constant]]) -> None:
        common = set[Constant].intersection(*(set(_history(folds, x, set())) for x in levels))
        used = dict.fromkeys(x for level in levels for x in _history(folds, level, common))
        self._makers = {x: folds.maker[x] for x in used if x in folds.maker and x not in common}
        self.handles: dict[Constant, Weight] = {}
        """The stored weights, with their values."""
        unpacked = set[Constant].intersection(*map(set, levels))
        for constant in (x for x in used if x not in self._makers):
            handle = replace(constant.weight, array=folds.array(constant))
            if constant in unpacked or not self._store_narrow(constant, handle):
                self.handles[constant] = handle

    def packed(self) -> set[str]:
        """The names of the weights that a level makes others from."""
        return {x.weight.name for fold in self._makers.values() for x in fold.inputs}

    def packing(self, outputs: Sequence[Constant]) -> ModuleOp:
        """A module whose function computes these weights from the stored ones."""
        block, values = Block(), dict[Constant, SSAValue]()
        names = [f"packed.{n}" for n in range(len(outputs))]
        function = relax.FuncOp.make(regions=[Region(block)], sym_name="pack", output_names=names)
        tir.keep_trees(module := ModuleOp([function]))

        def value(constant: Constant) -> SSAValue:
            if constant in values:
                return values[constant]
            if constant in self.handles:
                kind = type_of(constant.tensor)
                op = relax.ConstantOp.make((), [kind], value=self.handles[constant])
                values[constant] = op.result
            else:
                fold = self._makers[constant]
                op = kernels.call(fold.kernel, [*map(value, fold.inputs)])
                values.update(zip(fold.outputs, op.results, strict=True))
            block.add_op(op)
            return values[constant]

        with relax.KernelTable(module) as kernels:
            block.add_op(relax.ReturnOp.make([*map(value, outputs)]))
        return module

    def _store_narrow(self, constant: Constant, handle: Weight) -> bool:
        """A level may pack a weight in 16 bits, so its source must not take twice that."""
        array, wide = handle.array, constant.tensor
        if array is None or wide.dtype != "float32" or array.nbytes < LEAST_BYTES:
            return False
        if not (dtype := next((x for x in ("bfloat16", "float16") if is_exact(array, x)), None)):
            return False
        name, digest = derived_name([handle], f"{handle.name} as {dtype}")
        narrow = Constant(
            Weight(name, None, None, digest, handle.origins), wide._replace(dtype=dtype)
        )
        self.handles[narrow] = replace(narrow.weight, array=array.astype(dtypes.to_numpy(dtype)))
        self._makers[constant] = Fold(_widening(narrow.tensor, wide), (narrow,), (constant,))
        return True
