import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

from tests.frontend.graphs import Graph
from tests.frontend.operators.quantized.test_linear import integers
from tests.models import assert_close

SHORT = {"q4_0": 18, "q4_1": 20, "q5_0": 22, "q5_1": 24, "q8_0": 34, "q8_1": 36}
SHORT |= {"iq4_nl": 18, "mxfp4": 17}
LONG = {"q2_k": 84, "q3_k": 110, "q4_k": 144, "q5_k": 176, "q6_k": 210, "q8_k": 292, "iq4_xs": 136}


@pytest.mark.parametrize("constant", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_every_format(constant):
    g = Graph(29)
    for elements, formats in ((32, SHORT), (256, LONG)):
        for name, size in formats.items():
            g.inputs[name] = data = integers("uint8", 6 * size)
            shape = [3, 2 * elements]
            g("DequantizePacked", data if constant else name, format=f"gguf:{name}", shape=shape)
    with np.errstate(all="ignore"):
        want = ReferenceEvaluator(g.model()).run(None, g.feed())
    assert_close(g.compile().run(g.feed()), want, 1e-6)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "gguf:iq2_xs"}, "format='gguf:iq2_xs' is not supported; it can be gguf:q4_0"),
        ({"shape": [2, 16]}, "must end in a multiple of 32"),
        ({"shape": [64]}, r"the data has the shape \[18\], but needs \[36\]"),
    ],
)
def test_refusals(options, message):
    g = Graph(29, x=("uint8", (18,)))
    g("DequantizePacked", "x", **{"format": "gguf:q4_0", "shape": [32]} | options)
    g.refused(message)
