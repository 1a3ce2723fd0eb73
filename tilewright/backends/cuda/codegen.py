"""From a lowered module to a cubin, with all kernels in one NVRTC program, and a host program."""

from concurrent.futures import ThreadPoolExecutor
from importlib.resources import files

from tilewright.backends.cuda.checks import defer_checks
from tilewright.backends.cuda.kernel import emit_launch, works_on_tiles
from tilewright.backends.cuda.nvrtc import compile_cuda
from tilewright.backends.llvm.gpu_host import host_object
from tilewright.backends.program import Lowered, place_weights
from tilewright.backends.work import describe_work
from tilewright.dialects.tir import stmt
from tilewright.runtime.program.artifact import Artifact, Machine
from tilewright.target import Target


def emit_source(lowered: Lowered, target: Target) -> str:
    functions = "\n\n".join(
        emit_launch(kernel, launch, f"{entry.symbol}_{n}", target)
        for kernel, entry in zip(lowered.kernels, lowered.program.kernels, strict=True)
        for n, launch in enumerate(stmt.launches(kernel))
    )
    # Include this only if needed: NVRTC takes longer over it than over most models' kernels.
    headers = "#include <cuda_fp16.h>\n" * ("__half" in functions or "__float2half" in functions)
    parts = ["prelude.cuh", *["tiles.cuh"] * any(map(works_on_tiles, lowered.kernels))]
    prelude = "".join((files("tilewright.backends.cuda") / name).read_text() for name in parts)
    return f"{headers}{prelude}\n{functions}\n"


def generate(lowered: Lowered, target: Target) -> Artifact:
    deferred = defer_checks(lowered.program)
    with ThreadPoolExecutor(1) as background:
        weights = background.submit(place_weights, lowered)
        host = background.submit(host_object, deferred.program, target.triple)
        source = emit_source(lowered, target) + deferred.source
        compiled = compile_cuda(source, target.gpu)
        return Artifact(
            program=lowered.program,
            machine=Machine(target.text, target.triple, (), gpu=target.gpu),
            code=compiled.cubin,
            support=compiled.ptx,
            weights=weights.result(),
            source=source,
            work=tuple(map(describe_work, lowered.kernels)),
            host=host.result(),
        )
