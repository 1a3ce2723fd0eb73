"""A compiled module's code as assembly, for people to read."""

from tilewright.backends.llvm.machine import Unit
from tilewright.runtime.program.artifact import Artifact


def assembly(artifact: Artifact) -> str:
    """Compiles the artifact's LLVM IR again, with the settings that made its object file."""
    unit = Unit(artifact.source, artifact.machine.triple, artifact.machine.features)
    unit.compile(as_object=False)
    return unit.output().decode()
