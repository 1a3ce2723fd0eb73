"""LLVM's side of the backend: it parses and optimizes IR text for a target machine."""

from collections.abc import Sequence

from llvmlite import binding

_BASELINE_CPUS = {"x86_64": "x86-64", "aarch64": "generic"}


def target_machine(
    triple: str, features: Sequence[str] = (), opt: int = 2
) -> binding.TargetMachine:
    """It makes position-independent code for the architecture's oldest CPU plus `features`."""
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    return binding.Target.from_triple(triple).create_target_machine(
        cpu=_BASELINE_CPUS[triple.partition("-")[0]],
        features=",".join(f"+{feature}" for feature in features),
        opt=opt,
        reloc="pic",
        codemodel="small",
    )


def parse(source: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    module = binding.parse_assembly(source, binding.create_context())
    module.data_layout = str(machine.target_data)
    module.verify()
    return module


def optimize(source: str, machine: binding.TargetMachine) -> binding.ModuleRef:
    """Runs only the passes that put local buffers in registers, in a third of the time of -O2.

    The schedule has already vectorized and unrolled, and `indices.py` has hoisted invariants.
    """
    module = parse(source, machine)
    passes = binding.create_new_module_pass_manager()
    passes.add_simplify_cfg_pass()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.run(
        module, binding.create_pass_builder(machine, binding.create_pipeline_tuning_options())
    )
    return module
