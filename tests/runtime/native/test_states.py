"""States through the C API. The checks themselves are in states.c."""

import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.runtime.native.test_on_gpu import build, output
from tests.stateful import parsed
from tilewright.runtime import native

# `rows` grows in place or starts again, `window` keeps its last five, and `runs` counts.
LEDGER = """
    ledger (float[b, n] x, int64[1] restart, int64[1] pick, float[b, past] rows,
            float[b, kept] window, int64 runs) => (float[] y, float[] all, float[] last, int64 more)
    <int64 one = {1}, int64[1] start = {-5}, int64[1] end = {1000000}, int64[1] axis = {1}> {
        afresh = Cast <to = 9> (restart)
        all = If(afresh) <then_branch = first () => (float[] a) { a = Identity(x) },
            else_branch = later () => (float[] b) { b = Concat <axis = 1> (rows, x) }>
        joined = Concat <axis = 1> (window, x)  last = Slice(joined, start, end, axis)
        more = Add(runs, one)
        sum = ReduceSum <keepdims = 0> (all)  small = Sin(sum)  zero = Cast <to = 7> (small)
        at = Add(pick, zero)  y = Gather(x, at) }"""


def exported(folder, target):
    require_tool("cc")
    states = {"rows": "all", "window": "last", "runs": "more"}
    lib = tw.compile(parsed(LEDGER), target, states=states)
    assert [x.in_place for x in lib.states] == [True, False, False]
    lib.export_library(path := folder / "ledger.so")
    return path


@pytest.mark.slow
def test_on_the_cpu_under_the_address_sanitizer(tmp_path):
    library = exported(tmp_path, "llvm")
    checking = ["-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    program = build("states.c", tmp_path / "opening", *native.compiler_flags(), *checking)
    assert output(program, library) == "done\n"


@pytest.mark.slow
@pytest.mark.cuda
def test_on_a_gpu(tmp_path):
    library = exported(tmp_path, "cuda")
    program = build("states.c", tmp_path / "linked", "-DON_GPU", library, "-l:libcuda.so.1")
    assert output(program) == "done\n"
