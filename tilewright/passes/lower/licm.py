"""xDSL's loop-invariant code motion, on `tir.for`. Its own `licm` pass matches only `scf.for`."""

from dataclasses import dataclass
from typing import Any, cast

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects.tir.ops import ForOp


@dataclass(frozen=True)
class HoistInvariants(ModulePass):
    """Moves arithmetic out of the loops that it does not depend on, by xDSL's `licm`."""

    name = "tir-licm"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        # This imports xDSL's `scf` and `arith`, which are slow to load.
        from xdsl.transforms.loop_invariant_code_motion import move_loop_invariant_code

        for loop in [x for x in op.walk(region_first=True) if isinstance(x, ForOp)]:
            move_loop_invariant_code(cast(Any, loop))
