"""Foresees what the rest of the pipeline will make of a kernel that has just been scheduled.

A backend can then compile the kernel on other cores while the passes go on. It compares the
forecast with the real result, so a wrong one costs time but cannot change the code.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass

from tilewright.dialects import relax
from tilewright.dialects.tir import Kernel
from tilewright.passes.lower.sharing import likely_unchanged
from tilewright.passes.lower.threads import lifted, synchronized
from tilewright.passes.schedule.kernels import Watcher, watching_schedules
from tilewright.passes.weights.hoisting import HoistConstants, without_packing


def forecasting(
    passes: Sequence[ModulePass], expect: Callable[[Kernel], None]
) -> AbstractContextManager[None]:
    """While the default `passes` run in here, `expect` gets kernels in their likely final form."""

    def watcher_for(module: ModuleOp) -> Watcher:
        table = relax.KernelTable(module)
        called = {table.kernel_of(call): len(call.inputs) for call in table.calls()}
        inputs = {kernel.name: called[kernel] for kernel in likely_unchanged([*called])}

        def watch(kernel: Kernel) -> None:
            if kernel.name in inputs:
                kernel = without_packing(kernel, inputs[kernel.name]) if hoists else kernel
                if not kernel.blocks:
                    expect(lifted(synchronized(kernel)))

        return watch

    hoists = HoistConstants() in passes
    return watching_schedules(watcher_for)
