"""A compiled module's code as assembly, for people to read."""

from tilewright.backends.llvm.machine import optimize, target_machine
from tilewright.runtime.program.artifact import Artifact


def assembly(artifact: Artifact) -> str:
    """Made again from the artifact's LLVM IR, in the way that its object file was."""
    machine = target_machine(artifact.machine.triple, artifact.machine.features)
    machine.set_asm_verbosity(True)  # The comments mark loops and spills.
    return machine.emit_assembly(optimize(artifact.source, machine))
