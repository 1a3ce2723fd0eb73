"""Random graphs find no fault in the compiler, and do find the ones that are planted in it."""

import os
import random
from dataclasses import replace
from itertools import count

import numpy as np
import pytest

import tilewright as tw
from tests.differential import grower
from tests.differential.__main__ import main
from tests.differential.compare import difference, mismatch
from tests.differential.generate import BATCH, Options, generate
from tests.differential.graph import FEEDS, Graph, Settings, Value
from tests.differential.grower import Grower
from tests.differential.search import search
from tilewright.compiler import pipeline
from tilewright.dialects import relax
from tilewright.passes.algorithms.winograd.loops import Writer
from tilewright.passes.graph import simplify
from tilewright.passes.graph.rewriting import TablePattern

FIRST = BATCH * random.Random(os.environ.get("TILEWRIGHT_TEST_SEED", "0")).randrange(10**6)


@pytest.mark.parametrize(
    ("start", "graphs", "nodes"),
    [
        *((start, BATCH, 3) for start in range(0, 30, BATCH)),
        pytest.param(30, 60, 3, marks=pytest.mark.slow),
        pytest.param(90, 10, 12, marks=pytest.mark.slow),
    ],
)
def test_random_graphs_keep_their_meaning(start, graphs, nodes):
    failures = search(range(FIRST + start, FIRST + start + graphs), Options(nodes))
    assert not (report := "".join(map(str, failures))), f"with --nodes {nodes}:\n{report}"


def test_a_seed_always_gives_the_same_graph():
    first, second = (generate(7, Options(8)) for _ in range(2))
    assert first.model() == second.model()
    for a, b in zip(first.values(), second.values(), strict=True):
        assert [x.tobytes() for x in a.arrays] == [x.tobytes() for x in b.arrays]


def _seed_with(wanted):
    """The first whose graph has a value that is `wanted`."""
    return next(n for n in count() if any(map(wanted, generate(n, Options()).values())))


def _is_square_transpose(x):
    is_transpose = x.node is not None and x.node.op_type == "Transpose"
    return is_transpose and x.shape == x.operands[0].shape and x.rank == 2 and _varies(x)


def _varies(x):
    return x.arrays[0].tobytes() != x.operands[0].arrays[0].tobytes()


@pytest.mark.slow
def test_a_wrong_rewrite_is_found_and_shrunk_to_its_node(monkeypatch, capsys):
    def keeps_its_shape(b, op):
        return op.inputs[0] if op.inputs[0].type == op.result.type else None

    faulty = TablePattern([(relax.TransposeOp, keeps_its_shape)])
    monkeypatch.setattr(simplify.Simplify, "pattern", faulty)
    seed = _seed_with(_is_square_transpose)
    assert main([str(seed), str(seed + 1), "--verify"]) == 1
    header, problem, _, *values, _, _, summary = capsys.readouterr().out.splitlines()
    assert header == f"FAILED seeds {seed} {seed + 1}"
    assert problem.startswith("opt_level=3")
    assert [line.split(" = ")[1].split()[0] for line in values] == ["input", "Transpose"]
    assert summary.endswith("1 failed")


def _graph_of(op, shape, weight, target, **attributes):
    g = Grower(1, 18)
    weight = g.constant(g.array(weight, "float32", 0.05))
    x = g.given([g.array(shape, "float32")] * FEEDS)
    return Graph([g(op, x, weight, **attributes)], Settings(18, target, 2))


def test_poison_shows_that_strassen_mixes_rows(monkeypatch):
    monkeypatch.setattr(grower, "_MAX_ELEMENTS", 1 << 20)
    assert mismatch(_graph_of("MatMul", [128, 768], [768, 768], "llvm")) is None
    found = mismatch(_graph_of("MatMul", [128, 768], [768, 768], "llvm -strassen=on"))
    assert found.startswith("opt_level=3, with nan at element")


def test_poison_shows_a_winograd_tile_that_is_not_computed_again(monkeypatch):
    graph = _graph_of("Conv", [1, 48, 24, 24], [48, 48, 3, 3], "llvm", pads=[1] * 4)
    assert mismatch(graph) is None
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    monkeypatch.setattr(Writer, "direct_tile", lambda *_: None)
    assert mismatch(graph).startswith("opt_level=3, with nan at element")


def test_a_stray_access_hits_a_guard_page(monkeypatch):
    """The interpreter gives each kernel one row more than there is. Native code is right."""

    def compile_too_eagerly(*arguments, **options):
        artifact = (lib := real(*arguments, **options)).artifact
        (function,) = artifact.program.functions
        body = [
            replace(x, dims=tuple(("add", dim, 1) for dim in x.dims)) if hasattr(x, "dims") else x
            for x in function.body
        ]
        program = replace(artifact.program, functions=(replace(function, body=tuple(body)),))
        return type(lib).from_artifact(replace(artifact, program=program))

    def has_open_rows(x):
        is_sum = x.node is not None and x.node.op_type == "Add"
        return is_sum and x.rank > 0 and isinstance(x.shape[0], tuple) and 0 not in x.shape

    real = tw.compile
    monkeypatch.setattr(tw, "compile", compile_too_eagerly)
    monkeypatch.setattr(pipeline, "VERIFY_EACH_PASS", False)
    seed = _seed_with(has_open_rows)
    (failure,) = search(range(seed, seed + 1), Options())
    assert "crashed" in failure.problem
    assert len(failure.graph.nodes()) == 1


@pytest.mark.parametrize(
    ("got", "is_wrong"),
    [
        (np.float32([1.00005, np.nan, np.inf]), False),
        (np.float32([1.0002, np.nan, np.inf]), True),
        (np.float32([np.nan, np.nan, np.inf]), True),
        (np.float32([1, 0, np.inf]), True),
        (np.float32([1, np.nan, -np.inf]), True),
        (np.float64([1, np.nan, np.inf]), True),
        (np.float32([[1, np.nan, np.inf]]), True),
    ],
)
def test_one_wrong_element_is_a_difference(got, is_wrong):
    want = Value("y", [np.float32([1, np.nan, np.inf])] * FEEDS, [1e-4] * FEEDS)
    assert (difference(got, want, 0) is not None) == is_wrong
