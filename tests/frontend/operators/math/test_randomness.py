import math
import os

import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import on_each_build
from tests.frontend.graphs import Graph, f32, interpret, scalar

COUNT = 40000


def distance(samples, cumulative) -> float:
    """Kolmogorov's statistic, which a true sample exceeds 2 with a probability of 0.0007."""
    expected = np.vectorize(cumulative)(np.sort(samples, axis=None).astype(float))
    return np.abs(expected - np.linspace(0, 1, samples.size)).max() * math.sqrt(samples.size)


def is_near(hits, probability: float) -> bool:
    return abs(hits.mean() - probability) <= 4 * math.sqrt(
        probability * (1 - probability) / hits.size
    )


@on_each_build
def test_distributions(build):
    g = Graph(22, x=("n", 4), logits=(2, "classes"))
    g("RandomUniform", shape=[COUNT], low=-1.0, high=3.0, seed=1.0)
    g("RandomUniformLike", "x", dtype=10, seed=1.0)
    g("RandomNormal", shape=[2, COUNT // 2], mean=2.0, scale=0.5, dtype=11, seed=2.0)
    g("RandomNormalLike", "x", seed=2.5)
    g("Bernoulli", "x", dtype=9, seed=3.0)
    g("Multinomial", "logits", sample_size=COUNT, seed=4.0)
    shares = np.array([[0, 0.5, 0.3, 0.2, 0], [0.1, 0, 0, 0.1, 0.8]])
    with np.errstate(divide="ignore"):
        feed = {
            "x": np.tile(f32(0, 0.1, 0.7, 1), (COUNT, 1)),
            "logits": np.log(shares, dtype="f") + 500,
        }
    uniform, halves, shifted, standard, flags, classes = g.compile(**build).run(feed)

    assert distance(uniform, lambda v: (v + 1) / 4) < 2
    assert distance(halves[:, 0], lambda v: v) < 2
    assert halves.max() < 1
    assert distance(shifted, lambda v: (1 + math.erf((v - 2) * math.sqrt(2))) / 2) < 2
    assert distance(standard[:, 0], lambda v: (1 + math.erf(v / math.sqrt(2))) / 2) < 2
    series = [uniform, np.roll(uniform, 1), halves.ravel()[:COUNT], *standard.T]
    assert np.abs(np.corrcoef(series) - np.eye(len(series))).max() < 4 / math.sqrt(COUNT)
    assert all(map(is_near, flags.T, (0, 0.1, 0.7, 1)))
    assert classes.dtype == np.int32
    assert all(is_near(classes[row] == c, share) for (row, c), share in np.ndenumerate(shares))


@on_each_build
def test_dropout_in_training(build):
    g = Graph(22, x=(COUNT,), ratio=scalar(0.25), training=scalar(True))
    g("Dropout", "x", "ratio", "training", results=2, seed=7)
    lib, feed = g.compile(**build), g.feed()
    y, kept = lib.run(feed)
    assert is_near(kept, 0.75)
    np.testing.assert_allclose(y, feed["x"] * kept / 0.75, rtol=1e-6)
    y, kept = lib.run(feed | {"training": scalar(False), "ratio": scalar(9.0)})
    assert kept.all()
    np.testing.assert_array_equal(y, feed["x"])
    with pytest.raises(tw.Error, match="the ratio must be at least 0 and less than 1"):
        lib.run(feed | {"ratio": scalar(1.0)})


def sources() -> Graph:
    """A seeded node, two alike without a seed, and a seeded one in a loop."""
    g = Graph()
    g("RandomUniform", shape=[8], seed=5.0)
    g("RandomUniform", shape=[8]), g("RandomUniform", shape=[8])
    body = g.inner(turn=scalar(0), going=scalar(True))
    drawn = body("RandomUniform", shape=[8], seed=5.0)
    g("Loop", scalar(3), scalar(True), body=body.returning("going", drawn))
    return g


@on_each_build
def test_a_seed_fixes_the_series_of_runs(build, tmp_path):
    lib, here = sources().compile(**build), sources().compile()
    lib.export_library(tmp_path / "model.tar")
    loaded = tw.load_module(tmp_path / "model.tar")
    a, b, c = (np.array([np.vstack(x.run({})) for _ in range(2)]) for x in (lib, loaded, here))
    assert len(np.unique(a)) == a.size
    for other in (b, c):
        np.testing.assert_array_equal(a[:, [0, 3, 4, 5]], other[:, [0, 3, 4, 5]])
        assert not np.array_equal(a[:, 1], other[:, 1])


@pytest.mark.slow
def test_the_interpreter_and_a_shared_library_draw_alike(tmp_path):
    lib = sources().compile()
    lib.export_library(tmp_path / "model.so")
    stepped, loaded = interpret(lib, {}), tw.load_module(tmp_path / "model.so").run({})
    np.testing.assert_array_equal(stepped[3], loaded[3])
    assert len(np.unique(np.vstack(stepped))) == 48


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("stepping", [False, True])
def test_forked_workers_draw_numbers_of_their_own(stepping):
    main = tw.VirtualMachine(sources().compile(), stepping=stepping)["main"]
    main()
    reader, writer = os.pipe()
    for _ in range(2):
        if not (child := os.fork()):
            try:
                os.write(writer, np.vstack(main()).tobytes())
            finally:
                os._exit(0)
        os.waitpid(child, 0)
    os.close(writer)
    with open(reader, "rb") as pipe:
        first, second = np.frombuffer(pipe.read(), np.float32).reshape(2, 6, 8)
    own = np.vstack(main())
    assert len(np.unique([first[1], second[1], own[1]], axis=0)) == 3
    np.testing.assert_array_equal([first[0], second[0]], [own[0], own[0]])  # It has a seed.
