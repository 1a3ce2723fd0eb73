"""From a lowered module to an object file."""

import gc
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from llvmlite import binding, ir

from tilewright.backends.llvm.host import emit_host
from tilewright.backends.llvm.kernel import emit_kernel
from tilewright.backends.llvm.support import BASELINE_CPUS, support_object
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
            # llvmlite knows no attributes that have values, so these go around its check.
            set.update(function.attributes, [f'"tune-cpu"="{target.cpu}"', '"no-builtins"'])
    return str(module)


def target_machine(triple: str, features: Sequence[str]) -> binding.TargetMachine:
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=BASELINE_CPUS[triple.partition("-")[0]],
        features=",".join(f"+{feature}" for feature in features),
        opt=2,
        reloc="pic",
        codemodel="small",
    )


def optimize(source: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(source, binding.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    # The schedule has vectorized and unrolled, and emission has hoisted what is invariant. What is
    # left is to put local buffers in registers, which takes a third of the time of LLVM's -O2.
    passes = binding.create_new_module_pass_manager()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return module


def generate(lowered: Lowered, target: Target) -> Artifact:
    # NumPy and LLVM both release the GIL, so the weights are packed while the code is made.
    with ThreadPoolExecutor(2) as background:
        support = background.submit(support_object, target.triple)
        weights = background.submit(place_weights, lowered)
        source = emit_module(lowered, target)
        machine = target_machine(target.triple, target.features)
        code = background.submit(lambda: machine.emit_object(optimize(source, machine)))
        # The IR is garbage by now, and collecting it also fits in the time that LLVM takes. It
        # happens on this thread, since some finalizers need the CUDA context that it has.
        gc.collect(1)
        return Artifact(
            program=lowered.program,
            machine=Machine(target.text, target.triple, target.features, target.jit),
            code=code.result(),
            support=support.result(),
            weights=weights.result(),
            source=source,
        )
