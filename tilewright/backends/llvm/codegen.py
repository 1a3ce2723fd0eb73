"""From a lowered module to an object file."""

import gc
from concurrent.futures import ThreadPoolExecutor

from llvmlite import ir

from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.machine import optimize, target_machine
from tilewright.backends.llvm.support import support_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target


def emit_module(lowered: Lowered, target: Target) -> str:
    module = ir.Module("tilewright")
    module.triple = target.triple
    pairs = zip(lowered.kernels, lowered.program.kernels, strict=True)
    emit_host(
        module,
        lowered.program,
        [emit_kernel(module, kernel, entry.symbol, target) for kernel, entry in pairs],
    )
    for function in module.functions:
        if not function.is_declaration:
            function.attributes.add("nounwind")
            # llvmlite's `add` refuses string attributes, so they go straight into the set.
            set.update(function.attributes, [f'"tune-cpu"="{target.cpu}"', '"no-builtins"'])
    return str(module)


def generate(lowered: Lowered, target: Target) -> Artifact:
    # NumPy and LLVM both release the GIL, so the weights are packed while the code is made.
    with ThreadPoolExecutor(2) as background:
        support = background.submit(support_object, target.triple)
        weights = background.submit(place_weights, lowered)
        source = emit_module(lowered, target)
        machine = target_machine(target.triple, target.features)
        code = background.submit(lambda: machine.emit_object(optimize(source, machine)))
        # Free llvmlite's IR objects while LLVM works. This must happen on the calling thread,
        # since the finalizers of other garbage may need that thread's CUDA context.
        gc.collect(1)
        return Artifact(
            program=lowered.program,
            machine=Machine(target.text, target.triple, target.features, target.jit),
            code=code.result(),
            support=support.result(),
            weights=weights.result(),
            source=source,
        )
