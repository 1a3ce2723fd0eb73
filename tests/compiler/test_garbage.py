"""A compile may skip the garbage collection, but must leave no weight in the garbage."""

import subprocess
import sys

import pytest

SCRIPT = """
import gc, sys
import numpy as np, onnx, tilewright as tw
from tilewright.dialects.relax.constants import living_weights

model = onnx.parser.parse_model('''
    <ir_version: 8, opset_import: ["" : 18]>
    layer (float[n, 64] x) => (float[n, 32] y) { a = MatMul(x, w)  y = Relu(a) }''')
model.graph.initializer.append(onnx.numpy_helper.from_array(np.ones((64, 32), np.float32), "w"))
options = {"after_pass": lambda *_: None} if sys.argv[1] == "watched" else {}
gc.disable()
collections = []
gc.callbacks.append(lambda phase, _: phase == "stop" and collections.append(phase))
for _ in range(2):
    lib = tw.compile(model, **options)
    print(len(collections), len(living_weights()))
"""


@pytest.mark.parametrize(("how", "wanted"), [("plain", "0 0 1 0"), ("watched", "1 0 2 0")])
def test_only_the_first_compile_skips_it_and_only_if_no_weight_is_left(how, wanted, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    done = subprocess.run([sys.executable, "-c", SCRIPT, how], capture_output=True, text=True)
    assert done.stdout.split() == wanted.split(), done.stderr
