"""The GPU schedules against NumPy. `TILEWRIGHT_TEST_SEED` draws other sizes."""

import os
import re

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tests.passes.ir import run_passes
from tests.passes.schedule.workloads import FAMILIES, Sizes, Workload, module_of, operands_of
from tilewright.backends.cuda.nvrtc import compile_cuda
from tilewright.dialects import relax
from tilewright.dialects import symbolic as sym

SEED = os.environ.get("TILEWRIGHT_TEST_SEED", "0")


def check(lib, workloads, s, turns=4):
    used = sym.variables(*(dim for w in workloads for shape in w.shapes for dim in shape))
    main = tw.VirtualMachine(lib, tw.cuda())["main"]
    for _ in range(turns):
        sizes = {name: s.choice(s.symbols[name]) for name in sorted(used)}
        inputs, wanted = [np.zeros((0, *sizes.values()), np.float32)], []
        for w in workloads:
            operands = operands_of(w, sizes)
            inputs += [x for n, x in enumerate(operands) if not (w.constant and n == 1)]
            wanted.append(w.reference(*(x.astype(np.float64) for x in operands)))
        results = main(*(tw.tensor(x, tw.cuda()) for x in inputs))
        for w, got, want in zip(workloads, results, wanted):
            scale = np.abs(want[np.isfinite(want)]).max(initial=1)
            label = f"{w.shapes} at {sizes}"
            np.testing.assert_allclose(got.numpy(), want, rtol=0, atol=1e-4 * scale, err_msg=label)


def draw(families, seed):
    s, workloads = Sizes(f"{SEED} {seed}"), []
    for family in families:
        for s.symbolic in (False, True):
            workloads.append(FAMILIES[family](s))
    return workloads, s


@pytest.mark.cuda
@pytest.mark.parametrize("family", FAMILIES)
def test_rules_keep_the_meaning(family):
    workloads, s = draw([family], family)
    check(tw.compile(module_of(workloads), "cuda"), workloads, s)


@pytest.mark.cuda
@pytest.mark.parametrize("first", range(0, len(FAMILIES), 3))
def test_the_default_schedule_alone_runs_everything(first):
    workloads, s = draw(list(FAMILIES)[first : first + 3], "default")
    module = run_passes(module_of(workloads), "relax-legalize", "tir-default-gpu-schedule")
    lib = tw.compile(module, "cuda", opt_level=0)
    assert "__shared__ __align__" not in lib.get_source()
    check(lib, workloads, s, turns=2)


@pytest.mark.cuda
@pytest.mark.parametrize("cores", [1, 6, 200])
def test_each_tile_size_and_split_reductions(cores):
    def product(m, k, n, constant):
        build = lambda b, *xs: b.apply("relu", b.emit(relax.MatmulOp, *xs))  # noqa: E731
        return Workload([(m, k), (k, n)], build, lambda x, y: np.maximum(x @ y, 0), constant)

    workloads = [
        product(197, 300, 136, True),
        product(130, 259, 67, False),
        product(1, 700, 90, True),
    ]
    check(tw.compile(module_of(workloads), f"cuda -num-cores={cores}"), workloads, Sizes(""), 1)


@pytest.mark.cuda
def test_a_few_long_rows_are_each_shared_among_blocks():
    nodes = [
        node("ReduceMax", "x", "largest"),
        node("ReduceSumSquare", "x last", "squares"),
        node("Softmax", "x", "shares"),
        node("LayerNormalization", "x one", "normal", axis=0),
    ]
    shape, names = (2, 9 << 14), [x.output[0] for x in nodes]
    model = make_model(nodes, {"x": shape}, {"last": [-1], "one": np.float32([1])}, names)
    lib, x = tw.compile(model, "cuda"), normal(*shape).astype(np.float64)
    assert all("workspace" in kernel.roles for kernel in lib.artifact.program.kernels)
    wanted = [
        x.max(keepdims=True),
        np.square(x).sum(-1, keepdims=True),
        np.exp(x) / np.exp(x).sum(-1, keepdims=True),
        (x - x.mean()) / np.sqrt(x.var() + 1e-5),
    ]
    assert_close(lib.run({"x": normal(*shape)}), [y.astype(np.float32) for y in wanted])


@pytest.mark.cuda
@pytest.mark.usefixtures("simulator")
@pytest.mark.slow
@pytest.mark.parametrize("order", ["forward", "reverse"])
def test_shared_memory_has_no_race_and_no_overrun(order, monkeypatch):
    monkeypatch.setenv("CUDA_SIM_SANITIZE", "1")
    monkeypatch.setenv("CUDA_SIM_ORDER", order)
    workloads, s = draw(["convolution", "softmax", "attention"], "sanitized")
    check(tw.compile(module_of(workloads), "cuda"), workloads, s, turns=2)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_contractions_compile_with_no_gpu_and_do_not_spill(arch):
    workloads, _ = draw(["matmul", "convolution", "attention"], arch)
    source = tw.compile(module_of(workloads), f"cuda -arch={arch} -num-cores=1").get_source()
    spills = re.findall(r"(\d+) bytes spill stores", compile_cuda(source, arch).log)
    assert len(spills) == source.count("__global__")
    assert set(spills) == {"0"}
