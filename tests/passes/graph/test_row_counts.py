import numpy as np
import pytest

from tests.frontend.graphs import Graph
from tests.models import normal
from tests.passes import networks
from tilewright.compiler.pipeline import compile_model
from tilewright.target import parse_target

SEQUENCE, CACHE = ("batch", "length", 256), ("batch", 2, "past", 8)


@pytest.mark.parametrize("converted", [False, True])
@pytest.mark.parametrize(
    ("cpu", "inputs", "dtype"),
    [
        ("icelake-server", {"x": SEQUENCE}, "float32"),
        ("icelake-server", {"x": ("batch", 256)}, "float16"),
        ("icelake-server", {"x": SEQUENCE, "keys": CACHE, "values": CACHE}, "float16"),
        ("znver4", {"x": SEQUENCE}, "float16"),
    ],
)
def test_the_type_of_weights_that_float16_holds(cpu, inputs, dtype, converted):
    g = Graph(**inputs)
    g("MatMul", "x", normal(256, 256).astype(np.float16).astype(np.float32))
    model = networks.in_float16(g.model(), True) if converted else g.model()
    target = parse_target(f"llvm -mtriple=x86_64-linux-gnu -mcpu={cpu}")
    assert [x.dtype.name for x in compile_model(model, target, {}, 3).weights] == [dtype]
