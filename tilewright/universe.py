"""Shows the dialects and passes to xDSL's tools, through the `xdsl.universe` entry point."""

from xdsl.universe import Universe

from tilewright.dialects.relax import RELAX
from tilewright.dialects.tir.dialect import TIR
from tilewright.dialects.vm import VM
from tilewright.passes.pipelines import PASSES

__all__ = ["UNIVERSE"]

UNIVERSE = Universe(
    all_dialects={dialect.name: lambda dialect=dialect: dialect for dialect in (RELAX, TIR, VM)},
    all_passes={name: lambda kind=kind: kind for name, kind in PASSES.items()},
)
