import numpy as np

from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, f32
from tests.models import normal


@on_each_build
def test_determinants(build):
    g = Graph(x=("b", "m", "m"))
    g("Det", "x")
    matrices = [
        *(normal(5, size, size) for size in (0, 1, 2, 3, 19)),
        np.eye(4, dtype="f")[None, [1, 2, 3, 0]],
        f32(1, 2, 3, 2, 4, 6, 0, 0, 1).reshape(1, 3, 3),
        np.diag(f32(1e30, 1e30, 1e-30, 1e-30))[None],
    ]

    def by_numpy(_, feed):
        return [np.linalg.det(feed["x"].astype(float)).astype("f")]

    lib = compare(g, build, *({"x": x} for x in matrices), tolerance=1e-4, reference=by_numpy)
    assert np.isnan(lib.run({"x": f32(0, 1, np.nan, 1).reshape(1, 2, 2)}))
