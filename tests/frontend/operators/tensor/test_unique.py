import numpy as np

from tests.frontend.builds import compare, on_each_build, run_guarded
from tests.frontend.graphs import Graph, f32


@on_each_build
def test_unique_elements_and_slices(build):
    g = Graph(x=("int64", ["a", "b", 2]))
    g("Unique", "x", results=4)
    g("Unique", "x", results=4, axis=-2)
    g("Unique", g("Cast", "x", to=1), results=4, axis=0, sorted=0)
    rng = np.random.default_rng(0)
    shapes = {(1, 1, 2): 1, (37, 1, 2): 3, (2, 64, 2): 2, (33, 17, 2): 200}
    compare(g, build, *({"x": rng.integers(-top, top, shape)} for shape, top in shapes.items()))


def test_nan_is_one_value_and_the_largest():
    g = Graph(x=("n",))
    g("Unique", "x", results=4)
    lib = g.compile()
    for x in (f32(np.nan, 2, -np.inf, np.nan, 2, np.inf, 0), f32()):
        for got, want in zip(
            run_guarded(lib, {"x": x}), np.unique(x, True, True, True), strict=True
        ):
            np.testing.assert_array_equal(got, want, strict=True)
