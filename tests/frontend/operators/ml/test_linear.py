import pytest

from tests.frontend.graphs import f32
from tests.frontend.operators.ml.graphs import MlGraph
from tests.models import normal


def test_classifiers_and_their_transforms(check):
    g = MlGraph(x=("n", 4))
    for transform in ("NONE", "SOFTMAX", "LOGISTIC"):
        for columns, labels in [(3, [7, 3, 5]), (1, [7, 3])]:
            g.ml(
                "LinearClassifier",
                "x",
                coefficients=normal(columns * 4).tolist(),
                intercepts=normal(columns).tolist(),
                classlabels_ints=labels,
                post_transform=transform,
            )
    check(g, g.feed(n=20), g.feed(n=1))


def test_regressors_and_their_transforms(check):
    g = MlGraph(x=f32(0.1, 0, 0.5, 0.9, 0.7, 0).reshape(3, 2))
    for transform in ("SOFTMAX_ZERO", "PROBIT"):
        weights = [1.0, 0, 0, 1, 0.5, 0.5]
        g.ml("LinearRegressor", "x", coefficients=weights, targets=3, post_transform=transform)
    g.ml("LinearRegressor", "x", coefficients=[1.0, 2], intercepts=[3.0])
    check(g)


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"classlabels_strings": ["a", "b"]}, "strings are not supported"),
        ({"classlabels_ints": [0, 1, 2]}, "do not make 3 rows"),
        ({"classlabels_ints": [0, 1]}, r"needs \[1, 2\]"),
        ({"classlabels_int": [0, 1]}, "no attribute 'classlabels_int'"),
    ],
)
def test_refusals(attributes, message):
    g = MlGraph(x=(1, 4))
    g.ml("LinearClassifier", "x", coefficients=[1.0] * 4, **attributes)
    g.refused(message)
