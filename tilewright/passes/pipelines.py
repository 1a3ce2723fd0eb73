"""Every pass by name, and the order in which `tw.compile` runs them."""

from dataclasses import fields

from xdsl.passes import ModulePass

from tilewright.passes.algorithms import bands, in_place, online_softmax, strassen, winograd
from tilewright.passes.cpu.schedule import ScheduleForCpu
from tilewright.passes.gpu import binding, verify
from tilewright.passes.gpu.schedule import ScheduleForGpu
from tilewright.passes.graph import (
    attention,
    byte_products,
    cleanup,
    fold_constants,
    fold_scales,
    fuse,
    integer_products,
    layout,
    legalize,
    lift_params,
    merge_products,
    recognize,
    simplify,
    unify_dims,
    widen,
)
from tilewright.passes.lower import licm, plan_memory, threads, to_vm
from tilewright.passes.schedule import kernels
from tilewright.passes.weights import hoisting, low_bit, narrowing
from tilewright.target import Target

PASSES: dict[str, type[ModulePass]] = {
    kind.name: kind
    for kind in (
        attention.RecognizeAttention,
        bands.FuseBands,
        byte_products.ByteProducts,
        cleanup.EliminateCommonSubexpressions,
        cleanup.EliminateDeadCode,
        cleanup.InlineFunctions,
        fold_constants.FoldConstants,
        fold_scales.FoldScales,
        fuse.Fuse,
        integer_products.IntegerProducts,
        in_place.JoinInPlace,
        hoisting.HoistConstants,
        kernels.LowerBlocks,
        hoisting.MarkConstants,
        ScheduleForCpu,
        ScheduleForGpu,
        binding.DefaultGpuSchedule,
        unify_dims.UnifyDims,
        verify.VerifyMemory,
        layout.ChannelsLast,
        legalize.FindViews,
        legalize.Legalize,
        licm.HoistInvariants,
        lift_params.LiftTransformParams,
        low_bit.UnpackInRegisters,
        merge_products.MergeProducts,
        narrowing.NarrowWeights,
        online_softmax.OnlineSoftmax,
        plan_memory.PlanMemory,
        recognize.RecognizeLayers,
        simplify.Simplify,
        threads.InsertBarriers,
        threads.LiftWorkspace,
        to_vm.ExposeKernels,
        to_vm.LowerToVm,
        widen.WidenFloat16,
        winograd.Winograd,
        strassen.Strassen,
    )
}

# Each pass, with the lowest `opt_level` at which it runs.
_PIPELINE = (
    ("relax-inline", 0),
    ("relax-unify-dims", 1),
    ("relax-integer-products", 2),
    ("relax-widen-float16", 0),
    ("relax-fold-constants", 1),
    ("relax-cse", 1),
    ("relax-simplify", 1),
    ("relax-recognize-layers", 2),
    ("relax-recognize-attention", 2),
    ("relax-fold-scales", 2),
    ("relax-merge-products", 3),
    ("relax-byte-products", 2),
    ("relax-channels-last", 2),
    ("relax-fold-constants", 1),
    ("relax-cse", 1),
    ("relax-dce", 1),
    ("relax-online-softmax", 3),
    ("relax-legalize", 0),
    ("relax-fuse", 1),
    ("relax-find-views", 0),
    ("tir-mark-constants", 0),
    ("tir-unpack-in-registers", 2),
    ("tir-winograd", 3),
    ("tir-strassen", 3),
    ("relax-fold-constants", 2),
    ("tir-narrow-weights", 3),
    ("tir-fuse-bands", 3),
    ("tir-join-in-place", 3),
    ("tir-schedule-cpu", 0),
    ("tir-schedule-gpu", 0),
    ("tir-hoist-constants", 1),
    ("relax-cse", 1),
    ("relax-fold-constants", 1),
    ("relax-lift-transform-params", 0),
    ("tir-schedule-cpu", 0),  # For the packing that could not be done at compile time.
    ("tir-default-gpu-schedule", 0),
    ("tir-insert-barriers", 0),
    ("tir-verify-memory", 0),
    ("tir-lift-workspace", 0),
    ("vm-expose-kernels", 0),
    ("vm-lower", 0),
    ("vm-plan-memory", 0),
)
_CPU_ONLY = {
    "relax-widen-float16",
    "relax-byte-products",
    "tir-schedule-cpu",
    "tir-winograd",
    "tir-strassen",
    "tir-join-in-place",
    "tir-fuse-bands",
    "tir-narrow-weights",
    "tir-unpack-in-registers",
}
_GPU_ONLY = {"tir-schedule-gpu", "tir-default-gpu-schedule", "tir-verify-memory"}


def default_pipeline(target: Target, opt_level: int) -> list[ModulePass]:
    settings = {"target": target.text, "scalar_weights": opt_level > 0}
    skipped = _CPU_ONLY if target.gpu else _GPU_ONLY
    kinds = (
        PASSES[name] for name, level in _PIPELINE if level <= opt_level and name not in skipped
    )
    return [
        kind(**{f.name: settings[f.name] for f in fields(kind) if f.name in settings})
        for kind in kinds
    ]
