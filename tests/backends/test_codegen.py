"""Code that is compiled in parts, on several threads."""

import gc
import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, normal, reference
from tests.passes.networks import Graph
from tilewright.backends.llvm import codegen, machine, parts
from tilewright.backends.llvm.host import emit_host

X = {"x": normal(5, 7)}


@pytest.fixture(autouse=True)
def a_part_for_each_kernel(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(parts, "_PART_INSTRUCTIONS", 1)


def chain(width=9):
    """Its kernels have constants of their own, padding, and calls of the C library."""
    g = Graph()
    y = g.Tan(g.MatMul("x", normal(7, width, scale=0.1)))
    y = g.Softmax(g.Pad(y, np.array([1, 0, 0, 2])))
    g.Asin(g.MatMul(y, normal(width + 2, 3, scale=0.1)))
    return g.model({"x": ("n", 7)})


@pytest.mark.parametrize("jit", ["orcjit", "mcjit"])
def test_the_joined_parts_run_in_process(jit):
    assert_close(tw.compile(chain(), f"llvm -jit={jit}").run(X), reference(chain(), X))


def test_the_system_linker_takes_the_joined_parts(tmp_path):
    tw.compile(chain()).export_library(tmp_path / "chain.so")
    assert_close(tw.load_module(tmp_path / "chain.so").run(X), reference(chain(), X))


def test_the_thread_limit_is_obeyed_and_does_not_change_the_code(monkeypatch):
    compile_ir, counts, codes = parts.compile_ir, [], set()
    others = threading.active_count() - 1

    def watched(*args):
        counts.append(threading.active_count() - others)
        return compile_ir(*args)

    monkeypatch.setattr(parts, "compile_ir", watched)
    for limit in (1, 3):
        monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", str(limit))
        codes.add(tw.compile(chain(), "llvm -num-cores=2").artifact.code)
        assert max(counts) in ((1,) if limit == 1 else (2, 3))
    assert len(codes) == 1

    counts.clear()
    options = tw.ort.SessionOptions()
    options.intra_op_num_threads = 1
    tw.InferenceSession(chain().SerializeToString(), options)
    assert max(counts) == 1


def without_forecasts(monkeypatch, model):
    with monkeypatch.context() as patch:
        patch.setattr(codegen.CodeGenerator, "expect", lambda *_: None)
        return tw.compile(model).artifact


def test_kernels_are_written_once_and_before_the_passes_end(monkeypatch):
    late, emit, events = without_forecasts(monkeypatch, chain()), codegen.emit_kernel, []
    monkeypatch.setattr(codegen, "emit_kernel", lambda *args: events.append("ir") or emit(*args))
    monkeypatch.setattr(
        codegen, "emit_host", lambda *args: events.append("host") or emit_host(*args)
    )
    early = tw.compile(chain()).artifact
    assert events == ["ir"] * len(early.program.kernels) + ["host"]
    assert (early.source, early.program) == (late.source, late.program)


def test_watching_the_passes_does_not_change_the_code(monkeypatch):
    monkeypatch.setattr(parts, "_PART_INSTRUCTIONS", 500)
    watched = tw.compile(chain(), pipeline=lambda passes: passes, after_pass=lambda *_: None)
    assert watched.artifact.code == tw.compile(chain()).artifact.code


@pytest.mark.parametrize("part_instructions", [1, 500, 10**6])
def test_a_wrong_forecast_leaves_no_trace(monkeypatch, part_instructions):
    monkeypatch.setattr(parts, "_PART_INSTRUCTIONS", part_instructions)
    late, expect = without_forecasts(monkeypatch, chain()), codegen.CodeGenerator.expect

    def with_a_stray(self, kernel):
        expect(self, kernel)
        expect(self, kernel.named("stray"))

    monkeypatch.setattr(codegen.CodeGenerator, "expect", with_a_stray)
    lib = tw.compile(chain())
    assert lib.artifact.source == late.source
    assert b"stray" not in lib.artifact.code
    assert_close(lib.run(X), reference(chain(), X))


def test_ctrl_c_waits_until_llvmlite_has_handed_a_module_over(monkeypatch, request):
    # A shell's background job ignores this signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    parse, parsed = machine.binding.parse_assembly, []

    def interrupted(*args):
        module = parse(*args)
        signal.raise_signal(signal.SIGINT)
        parsed.append(module)
        return module

    monkeypatch.setattr(machine.binding, "parse_assembly", interrupted)
    with pytest.raises(KeyboardInterrupt):
        machine.compile_ir("", "x86_64-linux-gnu")
    gc.collect()
    assert [module.closed for module in parsed] == [True]


def test_ctrl_c_in_llvm_stops_the_passes_when_there_is_one_thread(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "1")
    monkeypatch.setattr(parts, "compile_ir", interrupted)
    finished, interval = [], sys.getswitchinterval()
    with pytest.raises(KeyboardInterrupt):
        tw.compile(chain(), after_pass=lambda name, _: finished.append(name))
    assert "tir-schedule-cpu" not in finished
    assert sys.getswitchinterval() == interval


def test_a_compile_inside_another_forecasts_nothing_for_it(monkeypatch):
    """Its kernels may be for another CPU, and LLVM aborts on an instruction that it lacks."""
    expected, inner = [], Graph()
    monkeypatch.setattr(codegen.CodeGenerator, "expect", lambda _, x: expected.append(x.name))
    inner.Erf("x")

    def compile_another(name, _):
        if name == "import":
            tw.compile(inner.model({"x": (3,)}), pipeline=lambda passes: [*passes, "cse"])

    tw.compile(chain(), after_pass=compile_another)
    assert expected
    assert not any("erf" in name for name in expected)


def test_several_threads_compile_at_once():
    models, interval = [chain(width) for width in (8, 9, 10, 11)], sys.getswitchinterval()
    with ThreadPoolExecutor(len(models)) as pool:
        for model, lib in zip(models, pool.map(tw.compile, models)):
            assert_close(lib.run(X), reference(model, X))
    assert sys.getswitchinterval() == interval


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_was_forked_during_a_compile_can_compile(monkeypatch):
    inside, unlocked = threading.Event(), machine._unlocked
    monkeypatch.setattr(machine, "_unlocked", lambda *args: inside.set() or unlocked(*args))
    want, interval = reference(chain(12), X), sys.getswitchinterval()
    with ThreadPoolExecutor(1) as pool:
        compiled = pool.submit(tw.compile, chain())
        inside.wait()
        if (child := os.fork()) == 0:
            try:
                assert_close(tw.compile(chain(12)).run(X), want)
                assert (sys.getswitchinterval(), gc.isenabled()) == (interval, True)
                os._exit(0)
            finally:
                os._exit(1)
        assert os.waitpid(child, 0)[1] == 0
        assert_close(compiled.result().run(X), reference(chain(), X))


def test_an_error_in_a_later_part_leaves_no_thread_behind(monkeypatch):
    emit, before = codegen.emit_kernel, set(threading.enumerate())

    def interrupted(module, kernel, symbol, target):
        if symbol.endswith("_2"):
            raise KeyboardInterrupt
        emit(module, kernel, symbol, target)

    monkeypatch.setattr(codegen, "emit_kernel", interrupted)
    with pytest.raises(KeyboardInterrupt):
        tw.compile(chain())
    assert set(threading.enumerate()) <= before
    gc.collect()  # It frees the parts that were left, which must not crash.
