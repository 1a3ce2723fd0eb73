"""The LLVM backend holds stores to local buffers back, and must not change what is read."""

import numpy as np
import pytest

import tilewright as tw


def run(body):
    buffers = "%x: !tir.buffer<[8], f32>, %y: !tir.buffer<[8], f32>"
    y = tw.tensor(np.zeros(8, np.float32))
    tw.build(f"tir.func @f({buffers}) {{{body}}}")["f"](tw.tensor(np.arange(8, dtype="f") + 1), y)
    return y.numpy().tolist()


def copy(target, source, lanes):
    kind = f"vectorized({lanes})" if lanes > 1 else "unrolled"
    return f"tir.for %i < {lanes} {kind} {{ %v = tir.load {source}  tir.store %v, {target} }}\n"


def test_stores_of_different_widths_and_places_overlap():
    body = "%t = tir.alloc : !tir.buffer<[8], f32, local>\n"
    body += copy("%t[%i]", "%x[%i]", 8)
    body += copy("%t[%i + 4]", "%x[%i]", 4)
    body += copy("%t[%i + 2]", "%x[%i + 4]", 4)
    body += copy("%t[%i]", "%x[%i + 7]", 1)
    body += copy("%y[%i]", "%t[%i]", 8)
    assert run(body) == [8, 2, 5, 6, 7, 8, 3, 4]


def test_a_buffer_that_has_ended_does_not_overwrite_the_next_in_its_place():
    large = "tir.alloc : !tir.buffer<[4096], f32, local>\n"
    body = f"tir.for %u < 2 unrolled {{ %old = {large} {copy('%old[%i]', '%x[%i]', 4)} }}\n"
    body += f"%new = {large}" + copy("%new[%i + 1]", "%x[%i + 4]", 4)
    body += f"tir.for %j < 2 {{ {copy('%y[%j * 4 + %i]', '%new[%i + 1]', 4)} }}"
    assert run(body) == [5, 6, 7, 8] * 2


@pytest.mark.parametrize("size", [8, 4096], ids=["stack", "scratch"])
def test_every_thread_reads_a_buffer_from_outside_its_parallel_loop(size, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_NUM_THREADS", "3")
    lib = tw.build(f"""
    tir.func @f(%x: !tir.buffer<[2, 8], f32>, %y: !tir.buffer<[2, n, 8], f32>) {{
      tir.for %row < 2 {{
        %t = tir.alloc : !tir.buffer<[{size}], f32, local>
        {copy("%t[%i]", "%x[%row, %i]", 8)}
        tir.for %j < n parallel {{ {copy("%y[%row, %j, %i]", "%t[%i]", 8)} }}
      }}
    }}""")
    x, y = np.arange(16, dtype="f").reshape(2, 8), tw.tensor(np.zeros((2, 50_000, 8), "f"))
    lib["f"](x, y)
    assert (y.numpy() == x[:, None]).all()


@pytest.mark.parametrize("in_memory", [0, 1])
def test_a_small_buffer_that_is_marked_stays_off_the_stack(in_memory):
    lib = tw.build(f"""
    tir.func @f(%x: !tir.buffer<[8], f32>, %y: !tir.buffer<[8], f32>) {{
      %t = tir.alloc {{in_memory = {in_memory}}} : !tir.buffer<[8], f32, local>
      {copy("%t[%i]", "%x[%i]", 8)} {copy("%y[%i]", "%t[%i]", 8)}
    }}""")
    lib["f"](tw.tensor(x := np.arange(8, dtype="f")), y := tw.tensor(np.zeros(8, "f")))
    np.testing.assert_array_equal(y.numpy(), x)
    assert ("x float], align 64" in lib.get_source()) == (not in_memory)
