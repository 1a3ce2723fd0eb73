"""From a lowered module to an object file.

The code is cut into parts of a few kernels. While this thread writes the IR of one part, other
threads compile the parts before it, since LLVM needs no GIL. The cuts depend only on the code, so
the file is the same for any number of threads.
"""

from collections.abc import Iterator
from functools import partial

from tilewright import progress
from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.jobs import Job, Jobs
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.machine import Unit
from tilewright.backends.llvm.objects import join
from tilewright.backends.llvm.support import support_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.runtime.host.threads import num_threads
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target

# A part costs LLVM about as much as 200 instructions do. Larger parts would leave threads idle.
_PART_INSTRUCTIONS = 1500


def _parts(lowered: Lowered, target: Target) -> Iterator[Module]:
    part = Module()
    emit_host(part, lowered.program)
    pairs = zip(lowered.kernels, lowered.program.kernels, strict=True)
    for done, (kernel, entry) in enumerate(pairs):
        if part.instructions >= _PART_INSTRUCTIONS:
            yield part
            part = Module()
        progress.count(done, len(lowered.kernels))
        emit_kernel(part, kernel, entry.symbol, target)
    yield part


def generate(lowered: Lowered, target: Target) -> Artifact:
    whole, objects, waiting = Module(), list[bytes](), list[tuple[Unit, Job[None]]]()
    with Jobs(num_threads()) as jobs:
        weights = jobs.add(partial(place_weights, lowered))
        support = jobs.add(partial(support_object, target.triple))
        for part in _parts(lowered, target):
            whole.absorb(part)
            unit = Unit(part.text(target.triple), target.triple, target.features)
            waiting.append((unit, jobs.add(unit.compile)))
            while waiting and waiting[0][1].done():  # This frees LLVM's memory early.
                unit, job = waiting.pop(0)
                job.result()
                objects.append(unit.output())
        jobs.finish()
    for unit, job in waiting:
        job.result()
        objects.append(unit.output())
    return Artifact(
        program=lowered.program,
        machine=Machine(target.text, target.triple, target.features, target.jit),
        code=join(objects),
        support=support.result(),
        weights=weights.result(),
        source=whole.text(target.triple),
    )
