import numpy as np

from tests.frontend.graphs import f32, fails_and_recovers, i64
from tests.frontend.operators.ml.graphs import MlGraph

X = f32(1, -2, 0.5, 0, 0, 0, -3, -1, -2, 2, 7, 1).reshape(4, 3)


def test_scaling_and_selecting(check):
    g = MlGraph(x=X, whole=X.astype(np.int64), vector=X[0])
    for x in g.inputs:
        g.ml("Scaler", x, offset=[1.0, 2, 3], scale=[0.5, 2, -1])
        g.ml("ArrayFeatureExtractor", x, i64(2, 0).reshape(2, 1))
    for norm in ("MAX", "L1", "L2"):
        g.ml("Normalizer", "x", norm=norm)
    g.ml("Binarizer", "x", threshold=0.5)
    g.ml("FeatureVectorizer", "x", "x", inputdimensions=[2, 5])
    check(g)


def test_filling_in_and_encoding(check):
    g = MlGraph(x=np.where(X == -2, np.nan, X), whole=X.astype(np.int64))
    g.ml("Imputer", "x", imputed_value_floats=[4.0, 5, 6], replaced_value_float=np.nan)
    g.ml("Imputer", "whole", imputed_value_int64s=[9], replaced_value_int64=-2)
    g.ml("Normalizer", "x", norm="MAX")
    g.ml("OneHotEncoder", "whole", cats_int64s=[2, 0, -3, 1])
    g.ml("LabelEncoder", "x", keys_floats=[7, np.nan, 0, -3, 0.5], values_int64s=[1, 2, 3, 4, 5])
    g.ml("LabelEncoder", "whole", keys_int64s=[1], values_floats=[0.5], default_float=9.0)
    check(g)


def test_values_out_of_range():
    g = MlGraph(x=i64(1, 2), at=i64(0))
    g.ml("OneHotEncoder", "x", cats_int64s=[2, 1], zeros=0)
    g.ml("ArrayFeatureExtractor", "x", "at")
    lib = g.check()
    fails_and_recovers(lib, g.feed(), "in no category", x=i64(1, 3))
    fails_and_recovers(lib, g.feed(), "an index is 2, but must be from 0 to 1", at=i64(2))
