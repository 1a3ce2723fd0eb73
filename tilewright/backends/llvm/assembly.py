"""A compiled module's code as assembly, for people to read."""

from tilewright.backends.llvm.machine import compile_ir
from tilewright.runtime.program.artifact import Artifact


def assembly(artifact: Artifact) -> str:
    """Compiles the artifact's LLVM IR again, with the settings that made its object file."""
    machine = artifact.machine
    return compile_ir(artifact.source, machine.triple, machine.features, as_object=False).decode()
