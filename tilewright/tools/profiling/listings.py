"""Each kernel's own part of the scheduled IR and of the generated code."""

import re
from collections import defaultdict

from xdsl.dialects.builtin import ModuleOp

from tilewright.dialects import tir
from tilewright.runtime.program.artifact import Artifact

# Each pattern matches a whole function whose name begins with a kernel's symbol. The function
# of a parallel loop's turns has a number after that.
_SYMBOL = r"(?P<symbol>tw_(?:level\d+_)?kernel_\d+)(?:\.\d+)?_"
_LLVM = re.compile(rf'^define [^\n@]*@"?{_SYMBOL}.*?^}}', re.MULTILINE | re.DOTALL)
_ASSEMBLY = re.compile(rf"^{_SYMBOL}\w*:.*?(?=^\.Lfunc_end)", re.MULTILINE | re.DOTALL)
_CUDA = re.compile(rf'^extern "C" [^{{]*?{_SYMBOL}.*?^}}', re.MULTILINE | re.DOTALL)


def kernel_listings(artifact: Artifact, module: ModuleOp | None) -> dict[str, dict[str, str]]:
    """Texts by kernel and by title. `module` is the lowered IR, which a library does not keep."""
    listings: dict[str, dict[str, str]] = defaultdict(dict)
    for op in module.ops if module is not None else ():
        if isinstance(op, tir.FuncOp):
            listings[op.sym_name.data]["Scheduled IR"] = str(op)
    if artifact.machine.gpu:
        sources = [("CUDA C", _CUDA, artifact.source)]
    else:
        from tilewright.backends.llvm.assembly import assembly

        sources = [("Assembly", _ASSEMBLY, assembly(artifact)), ("LLVM IR", _LLVM, artifact.source)]
    names = {kernel.symbol: kernel.name for kernel in artifact.program.kernels}
    for title, pattern, text in sources:
        for match in pattern.finditer(text):
            texts = listings[names[match["symbol"]]]
            texts[title] = f"{texts.get(title, '')}{match[0]}\n"
    return listings
