"""Foresees what the rest of the pipeline will make of a kernel that has just been scheduled.

A backend can then compile the kernel on other cores while the passes go on. It compares the
forecast with the real result, so a wrong one costs time but cannot change the code.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from weakref import ref

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects.tir import Kernel
from tilewright.passes.lower.sharing import likely_unchanged
from tilewright.passes.lower.threads import lifted, synchronized
from tilewright.passes.schedule.kernels import Watcher, watching_schedules
from tilewright.passes.weights.hoisting import HoistConstants, without_packing


def forecasting(
    module: ModuleOp, passes: Sequence[ModulePass], expect: Callable[[Kernel], None]
) -> AbstractContextManager[None]:
    """While the default `passes` run in here, `expect` gets the likely final form of kernels."""

    def watcher_for(scheduled: ModuleOp) -> Watcher:
        if scheduled is not watched():  # As when `after_pass` compiles another model.
            return lambda _: None
        table = relax.KernelTable(scheduled)
        called = {table.callee_of(call): len(call.inputs) for call in table.calls()}
        inputs = {kernel.name: called[kernel] for kernel in likely_unchanged([*called])}

        def watch(kernel: Kernel) -> None:
            if kernel.name in inputs:
                kernel = without_packing(kernel, inputs[kernel.name]) if hoists else kernel
                if not kernel.blocks:
                    expect(lifted(synchronized(kernel)))

        return watch

    hoists = HoistConstants() in passes
    watched = ref(module)  # The backend's threads copy the context, and may outlast the module.
    return watching_schedules(watcher_for)
