"""A compiled module's code as assembly, for people to read."""

from tilewright.backends.llvm.machine import optimize, target_machine
from tilewright.runtime.program.artifact import Artifact


def assembly(artifact: Artifact) -> str:
    """Compiles the artifact's LLVM IR again, with the settings that made its object file."""
    machine = target_machine(artifact.machine.triple, artifact.machine.features)
    machine.set_asm_verbosity(True)  # The comments mark loops and spills.
    return machine.emit_assembly(optimize(artifact.source, machine))
