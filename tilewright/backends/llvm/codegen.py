"""From a lowered module to an object file.

The code is cut into parts of a few kernels. While this thread writes the IR of one part, other
threads compile the parts before it, since LLVM needs no GIL. The cuts depend only on the code, so
the file is the same for any number of threads.
"""

import gc
import sys
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import call
from queue import PriorityQueue
from typing import Any

from tilewright import progress
from tilewright.backends.llvm.builder import Module
from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.machine import compile_ir
from tilewright.backends.llvm.objects import join
from tilewright.backends.llvm.support import support_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.backends.work import describe_work
from tilewright.runtime.host.threads import in_parallel
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target

# Setting LLVM up for a part takes as long as compiling 200 instructions, so parts are several times
# that size. Much larger ones would leave threads idle at the end.
_PART_INSTRUCTIONS = 1500

_SWITCH_SECONDS = 0.00005


@contextmanager
def _switching_often() -> Generator[None]:
    """Has Python hand the GIL over sooner. LLVM's threads would wait 5 ms for it at each return."""
    with ExitStack() as stack:
        if (usual := sys.getswitchinterval()) > _SWITCH_SECONDS:  # Not if another compile set it.
            stack.callback(sys.setswitchinterval, usual)
            sys.setswitchinterval(_SWITCH_SECONDS)
        yield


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
    whole, objects = Module(), dict[int, bytes]()
    waiting = PriorityQueue[tuple[int, int, str]]()

    def compile_largest() -> None:
        """Small parts are left for the end, so that the threads finish together."""
        _, number, text = waiting.get_nowait()
        objects[number] = compile_ir(text, target.triple, target.features)

    def jobs() -> Iterator[Callable[[], Any]]:
        yield partial(place_weights, lowered)
        for number, part in enumerate(_parts(lowered, target)):
            whole.absorb(part)
            waiting.put((-part.instructions, number, part.text(target.triple)))
            yield compile_largest
        progress.step("compiling the last kernels")
        # These need the GIL, so they cost least while LLVM is still at work. The collection must
        # happen on this thread, since the finalizers of other garbage may need its CUDA context.
        gc.collect(1)
        yield lambda: tuple(map(describe_work, lowered.kernels))

    with _switching_often():
        weights, *_, work = in_parallel(call, jobs())
    return Artifact(
        program=lowered.program,
        machine=Machine(target.text, target.triple, target.features, target.jit, interface=3),
        code=join([objects[number] for number in sorted(objects)]),
        support=support_object(target.triple),
        weights=weights,
        source=whole.text(target.triple),
        work=work,
    )
