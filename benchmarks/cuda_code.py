"""What can be learnt about the CUDA code without a real GPU. Nothing here is a speed."""

import re
from collections.abc import Iterator

from benchmarks.engines import import_tilewright
from benchmarks.measure import Options, error
from benchmarks.report import Row
from benchmarks.worker import Failure
from benchmarks.zoo import Model

ARCHITECTURES = ("sm_80", "sm_90")


def _compile(model: Model, options: Options, target: str):
    tw = import_tilewright(options.threads)
    try:
        return tw.compile(model.path, target)
    except tw.Error as refusal:
        raise Failure(str(refusal)) from None


def resources(model: Model, options: Options) -> Iterator[Row]:
    """Registers and spills, as NVIDIA's assembler reports them."""
    from tilewright.backends.cuda.nvrtc import compile_cuda

    for architecture in ARCHITECTURES:
        source = _compile(model, options, f"cuda -arch={architecture}").get_source()
        log = compile_cuda(source, architecture).log
        spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
        yield {
            "arch": architecture,
            "functions": len(spills),
            "most_registers": max(map(int, re.findall(r"Used (\d+) registers", log)), default=0),
            "spilled_bytes": sum(spills),
            # A tile that never reached registers is in local memory too, and is no spill.
            "stack_bytes": sum(map(int, re.findall(r"(\d+) bytes stack frame", log))),
        }


def answers(model: Model, options: Options) -> Iterator[Row]:
    """The error against ONNX Runtime on the CPU, from one compile, on a GPU or the simulator."""
    import onnxruntime

    lib, session = _compile(model, options, "cuda"), onnxruntime.InferenceSession(model.path)
    for workload in model.workloads:
        feeds = workload.feeds()
        yield {"workload": workload.name, "error": error(lib.run(feeds), session.run(None, feeds))}
