"""`tw.build`: compiling IR that a person wrote."""

import os
import random
import re
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.guard_pages import guarded
from tests.models import assert_close, normal
from tilewright.compiler.pipeline import parse_module

ADD = """
tir.func @add(%a: !tir.buffer<[n], f32>, %b: !tir.buffer<[n], f32>, %c: !tir.buffer<[n], f32>) {
  tir.block "c" spatial(%i < n) {
    %x = tir.load %a[%i]
    %y = tir.load %b[%i]
    %sum = arith.addf %x, %y : f32
    tir.store %sum, %c[%i]
  }
}
"""

COUNT = """
tir.func @count(%a: !tir.buffer<[n], i64>) {
  LOOP {
    %x = tir.load %a[%i]
    %one = arith.constant 1 : i64
    %next = arith.addi %x, %one : i64
    tir.store %next, %a[%i + 1]
  }
}
"""

CALLS = (
    ADD
    + """
relax.func @twice(%x: !relax.tensor<[n], f32>) {
  %y = relax.call_tir @add(%x, %x) : !relax.tensor<[n], f32>
  relax.return(%y)
}
relax.func @head(%x: !relax.tensor<[n], f32>, %count: !relax.tensor<[1], i64>) {
  relax.match_cast(%count) {symbols = [?wanted]}
  relax.let {symbols = [kept], values = [min(max(?wanted, 0), n)]}
  %y = relax.slice(%x) {starts = [0], steps = [1], shape = [kept]} : !relax.tensor<[kept], f32>
  relax.return(%y)
}
relax.func @main(%x: !relax.tensor<[n, 3], f32>, %count: !relax.tensor<[1], i64>) {
  %flat = relax.reshape(%x) {shape = [n * 3]} : !relax.tensor<[n * 3], f32>
  %doubled = relax.call @twice(%flat) : !relax.tensor<[n * 3], f32>
  %front = relax.call @head(%doubled, %count) : !relax.tensor<[kept], f32>
  %y = relax.call @twice(%front) : !relax.tensor<[kept], f32>
  relax.return(%y, %doubled)
}
"""
)


@pytest.mark.parametrize("target", ["llvm -jit=orcjit", "llvm -jit=mcjit"])
@pytest.mark.parametrize("as_module", [False, True])
def test_a_kernel_runs_on_tensors_of_any_length(as_module: bool, target: str) -> None:
    add = tw.build(parse_module(ADD) if as_module else ADD, target)["add"]
    for length in (0, 1, 7, 8, 9, 100_003):
        a, b, c = (guarded(normal(length, seed=seed)) for seed in range(3))
        add(*map(tw.from_dlpack, (a, b, c)))
        np.testing.assert_array_equal(c, a + b)


def test_building_leaves_the_module_alone() -> None:
    module = parse_module(CALLS)
    before = str(module)
    tw.build(module)
    assert str(module) == before


def test_a_kernel_is_found_through_imports() -> None:
    outer = tw.build(COUNT.replace("LOOP", "tir.for %i < n - 1"))
    outer.import_module(tw.build(ADD))
    a, c = tw.tensor(normal(5)), tw.tensor(normal(5, seed=1))
    outer.get_function("add", query_imports=True)(a, a, c)
    np.testing.assert_array_equal(c.numpy(), normal(5) * 2)


def test_lengths_must_agree() -> None:
    with pytest.raises(tw.Error, match=r"5 in input 'a'.* 4 in input 'c'"):
        tw.build(ADD)["add"](*(tw.tensor(normal(n)) for n in (5, 5, 4)))


def test_an_in_place_loop_keeps_its_order() -> None:
    lib = tw.build(COUNT.replace("LOOP", "tir.for %i < n - 1"))
    for length in (0, 1, 100_003):
        a = guarded(np.zeros(length, np.int64))
        lib["count"](tw.from_dlpack(a))
        np.testing.assert_array_equal(a, np.arange(length))
    assert " x i64>" not in lib.get_source()


@pytest.mark.parametrize(
    "loop",
    [
        "tir.for %i < n - 1 parallel",
        "tir.for %i < min(n - 1, 8) vectorized(8)",
        'tir.block "a" spatial(%i < n - 1)',
    ],
)
def test_an_in_place_loop_cannot_be_made_unordered(loop: str) -> None:
    with pytest.raises(tw.Error, match=r"carries a dependence|another of its points writes"):
        tw.build(COUNT.replace("LOOP", loop))


@pytest.mark.parametrize(("name", "dtype"), [("f32", np.float32), ("f16", np.float16)])
def test_a_block_may_grow_with_the_loop_around_it(name: str, dtype: type) -> None:
    lib = tw.build(f"""
    tir.func @sums(%a: !tir.buffer<[n], {name}>, %b: !tir.buffer<[n], {name}>) {{
      tir.for %j < n {{
        tir.block "b" reduce(%i < %j + 1) {{
          %v = tir.load %a[%i]
          tir.store add %v, %b[%j]
        }}
      }}
    }}""")
    a, b = (guarded(np.arange(41, dtype=dtype)) for _ in range(2))
    lib["sums"](tw.from_dlpack(a), tw.from_dlpack(b))
    np.testing.assert_array_equal(b, np.cumsum(a))


def test_functions_call_each_other_and_stay_callable() -> None:
    vm, x = tw.VirtualMachine(tw.build(CALLS), tw.cpu()), normal(5, 3)
    for count in (0, 4, 99):
        results = vm["main"](tw.tensor(x), tw.tensor(np.array([count])))
        assert_close([y.numpy() for y in results], [x.ravel()[:count] * 4, x.ravel() * 2], 0)
    assert_close([vm["twice"](tw.tensor(x[0]))[0].numpy()], [x[0] * 2], 0)


def test_a_call_may_carry_a_loop() -> None:
    lib = tw.build("""
    !t = !relax.tensor<[n], f32>
    relax.func @power(%x: !t) {
      %y = relax.loop(%x) {index = i, limit = n} args(%carried: !t) {
        %next = relax.add(%carried, %carried) : !t
        relax.yield(%next)
      } : !t
      relax.return(%y)
    }
    relax.func @main(%x: !relax.tensor<[i], f32>) {
      %once = relax.call @power(%x) : !relax.tensor<[i], f32>
      %again = relax.call @power(%once) : !relax.tensor<[i], f32>
      relax.return(%again)
    }""")
    assert_close(lib.run({"input0": normal(3)}), [normal(3) * 64], 0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("builtin.module {\n}", "no function"),
        ("tir.func @f(", "invalid IR"),
        ("func.func @f() {}", "invalid IR"),
        (ADD + ADD, "invalid IR"),
        (ADD.replace("%i < n", "%i < m"), "needs a parameter that has m as a dimension"),
        (ADD.replace("arith.addf", "arith.addi"), "invalid IR"),
        (ADD.replace("%a[%i]", f"%a[%i + {1 << 70}]"), "64 bits"),
        (ADD.replace("%i < n", f"%i < {'(' * 999}n{')' * 999}"), "nested too deeply"),
        (ADD.replace("f32", "i1").replace("arith.addf %x, %y", "math.absi %x"), "cannot contain"),
        ("tir.func @f(%x: f32) {\n}", "parameters are buffers"),
        ("relax.func @f() {\n relax.call @f\n relax.return\n}", "calls itself"),
        (CALLS.replace("@twice(%flat) : !relax.tensor<[n * 3]", "@twice(%flat) : !relax.tensor<[n]")
         .replace("(%y, %doubled)", "(%y)"), "a call of it declares"),
        ('relax.func @f() {\n %w = relax.constant {value = "w"} : !relax.tensor<[99], f32>\n'
         " relax.return(%w)\n}", "does not have its values"),
    ],
    ids=lambda text: text[-30:],
)  # fmt: skip
def test_bad_ir_is_an_error(text: str, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        tw.build(text)


def test_what_is_not_ir_is_an_error() -> None:
    with pytest.raises(tw.Error, match="IR"):
        tw.build(5)


_TOKEN = re.compile(r'"[^"\n]*"|[%@!?]?[\w.]+')


@pytest.mark.parametrize("dialect", ["relax", "tir", "vm"])
def test_a_typo_builds_or_is_an_error(dialect: str) -> None:
    """One token of a valid module becomes another of its kind, or goes."""
    source = Path(__file__).parents[2] / "lit_tests" / "dialects" / f"{dialect}.mlir"
    text, rng = (
        re.sub(r"//.*", "", source.read_text()),
        random.Random(os.environ.get("TILEWRIGHT_TEST_SEED", "0")),
    )
    text = text.replace('"dense.weight"', "[0.5]")
    tokens, refused = list(_TOKEN.finditer(text)), 0
    tw.build(text)

    def kind(token: str) -> str:
        return "0" if token[0].isdigit() else "a" if token[0].isalpha() else token[0]

    for old in rng.sample(tokens, 12):
        new = rng.choice(
            ["", *(x[0] for x in tokens if kind(x[0]) == kind(old[0]) and x[0] != old[0])]
        )
        try:
            tw.build(text[: old.start()] + new + text[old.end() :])
        except tw.Error:
            refused += 1
    assert refused


def test_the_documented_examples_build() -> None:
    page = (Path(__file__).parents[2] / "docs" / "dialects.md").read_text()
    examples = re.findall(r"```mlir\n(.*?)```", page, re.DOTALL)
    assert examples
    for text in examples:
        name = re.findall(r"func @(\w+)", text)[-1]
        assert callable(tw.build(text)[name])
