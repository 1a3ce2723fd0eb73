"""What can be learnt about the CUDA code without a real GPU. Nothing here is a speed."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from benchmarks.engines import import_tilewright
from benchmarks.measure import Options, error
from benchmarks.report import Row
from benchmarks.worker import Failure
from benchmarks.zoo import Model
from tests.cuda_sim.calls import calls_between_python
from tests.cuda_sim.counters import Counts, take_counts

ARCHITECTURES = ("sm_80", "sm_90")
COUNTED_BLOCKS = 2
# The counts are summed over the busiest kernels, up to this share of a run's memory traffic.
MOST_WORK = 0.9


def _compile(path: Path, options: Options, target: str):
    tw = import_tilewright(options.threads)
    try:
        return tw.compile(path, target)
    except tw.Error as refusal:
        raise Failure(str(refusal)) from None


def _precisions(model: Model, options: Options) -> Iterator[tuple[Row, Path]]:
    """The model as it is, and on request as ONNX Runtime's converter makes it in float16."""
    yield {"precision": "as given"} if options.float16 else {}, model.path
    if options.float16:
        import onnx
        from onnxruntime.transformers.onnx_model import OnnxModel

        halved = OnnxModel(onnx.load(model.path))
        halved.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
        halved.topological_sort()
        with TemporaryDirectory() as folder:
            onnx.save(halved.model, path := Path(folder, "model.onnx"), save_as_external_data=True)
            del halved
            yield {"precision": "float16"}, path


def resources(model: Model, options: Options) -> Iterator[Row]:
    """Registers and spills, as NVIDIA's assembler reports them."""
    from tilewright.backends.cuda.nvrtc import compile_cuda

    for precision, path in _precisions(model, options):
        for architecture in ARCHITECTURES:
            source = _compile(path, options, f"cuda -arch={architecture}").get_source()
            log = compile_cuda(source, architecture).log
            spills = [int(size) for size in re.findall(r"(\d+) bytes spill stores", log)]
            registers = map(int, re.findall(r"Used (\d+) registers", log))
            yield precision | {
                "arch": architecture,
                "functions": len(spills),
                "most_registers": max(registers, default=0),
                "spilled_bytes": sum(spills),
                # A tile that never reached registers is in local memory too, and is no spill.
                "stack_bytes": sum(map(int, re.findall(r"(\d+) bytes stack frame", log))),
            }


def _busiest(counts: dict[str, Counts]) -> list[str]:
    left, chosen = MOST_WORK * sum(x.traffic for x in counts.values()), list[str]()
    for function in sorted(counts, key=lambda name: -counts[name].traffic):
        if left > 0:
            chosen.append(function)
            left -= counts[function].traffic
    return chosen


def _traffic(lib: Any, counts: dict[str, Counts]) -> Row:
    """What the simulator counted in one run. Each launch of a kernel is one CUDA function."""
    names = {kernel.symbol: kernel.name for kernel in lib.artifact.program.kernels}
    kernel_of = {function: names.get(function.rpartition("_")[0], "check") for function in counts}
    entries = re.findall(r"\.entry (\w+)\((.*?)^\}$", lib.artifact.support.decode(), re.S | re.M)
    on_tensor_cores = {kernel_of[f] for f, ptx in entries if f in counts and "mma." in ptx}
    products = Counter[str]()
    for function, kernel in kernel_of.items():
        if re.search("matmul|conv|attention", kernel):
            products[kernel] = max(products[kernel], counts[function].launches)
    busiest = [counts[function] for function in _busiest(counts)]
    together, everything = sum(busiest, Counts()), sum(counts.values(), Counts())
    return {
        "launches": everything.launches,
        "bytes_used": f"{together.used_share:.1%}",
        "least_used": f"{min(x.used_share for x in busiest):.1%}",
        "conflicts": f"{together.conflict_overhead:.1%}",
        "most_conflicts": f"{max(x.conflict_overhead for x in busiest):.1%}",
        "tensor_cores": f"{sum(products[x] for x in on_tensor_cores)} of {products.total()}",
        "kernels": [
            {
                "kernel": kernel_of[function],
                "function": function,
                "launches": x.launches,
                "work": x.traffic / max(everything.traffic, 1),
                "bytes_used": x.used_share,
                "conflicts": x.conflict_overhead,
            }
            for function, x in sorted(counts.items(), key=lambda item: -item[1].traffic)
        ],
    }


def answers(model: Model, options: Options) -> Iterator[Row]:
    """The error against ONNX Runtime on the CPU, and on the simulator how memory is used."""
    import onnxruntime

    os.environ.setdefault("CUDA_SIM_COUNT", str(COUNTED_BLOCKS))
    session = onnxruntime.InferenceSession(model.path)
    wanted = [session.run(None, workload.feeds()) for workload in model.workloads]
    del session
    for precision, path in _precisions(model, options):
        lib = _compile(path, options, "cuda")
        for workload, want in zip(model.workloads, wanted, strict=True):
            feeds = workload.feeds()
            row = precision | {"workload": workload.name, "error": error(lib.run(feeds), want)}
            if path != model.path:
                peer = onnxruntime.InferenceSession(path).run(None, feeds)
                row["peer_error"] = error(peer, want)
            yield row | (_traffic(lib, counts) if (counts := take_counts()) else {})


def calls(model: Model, options: Options) -> Iterator[Row]:
    """What a warm run asks of the simulated driver, with its inputs and outputs on the GPU."""
    tw = import_tilewright(options.threads)
    for precision, path in _precisions(model, options):
        lib, workload = _compile(path, options, "cuda"), model.workloads[0]
        feeds = workload.feeds()
        run = partial(lib["main"], *(tw.tensor(feeds[x.name], "cuda") for x in lib.inputs))
        run()
        second, third = (calls_between_python(run) for _ in range(2))
        warm = Counter(name for piece in third for name in piece)
        working = [piece for piece in third if any("Launch" in name for name in piece)]
        yield precision | {
            "workload": workload.name,
            "graph_nodes": sum(piece.count("cuGraphAddKernelNode") for piece in second),
            "native_calls": len(working),
            "driver_calls": ", ".join(f"{count} {name}" for name, count in warm.items()),
        }
