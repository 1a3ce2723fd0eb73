"""The allocator and the thread pool, compiled from the LLVM IR in `support_ir/`.

The object defines `tw_reserve`, `tw_release`, `tw_launch` and `tw_pool`.
"""

from functools import cache
from importlib.resources import files

import llvmlite.binding as llvm

from tilewright.errors import Error

_PARTS = ("interface", "storage", "counter", "launch", "pool")
BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


@cache
def support_object(triple: str) -> bytes:
    """A position-independent object file for any CPU of the triple's architecture."""
    architecture = triple.partition("-")[0]
    if architecture not in BASELINE_CPUS or "linux" not in triple:
        raise Error(
            f"there is no thread pool for the target triple '{triple}': "
            "use x86_64-linux-gnu or aarch64-linux-gnu"
        )
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    machine = llvm.Target.from_triple(triple).create_target_machine(
        cpu=BASELINE_CPUS[architecture], opt=1, reloc="pic", codemodel="small"
    )
    folder = files("tilewright.backends.llvm") / "support_ir"
    source = "\n".join((folder / f"{part}.ll").read_text() for part in (*_PARTS, architecture))
    module = llvm.parse_assembly(source, llvm.create_context())
    module.triple = triple
    module.data_layout = str(machine.target_data)
    module.verify()
    # The IR passes would double the time this takes, to save nanoseconds for each kernel.
    return machine.emit_object(module)
