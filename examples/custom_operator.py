"""Compiles a model with two operators that ONNX does not have.

python examples/custom_operator.py
"""

from typing import Any

import numpy as np
import onnx

import tilewright as tw
from tilewright.custom_operators import OperatorBuilder


@tw.register_operator("com.example", "Snake")
def snake(op: OperatorBuilder, x: Any) -> Any:
    """x + sin(alpha * x)² / alpha, from operators that exist."""
    alpha = op.attr("alpha", 1.0)
    wave = op.call("Sin", op.call("Mul", x, alpha))
    return op.call("Add", x, op.call("Div", op.call("Mul", wave, wave), alpha))


@tw.register_operator("com.example", "Autocorrelation")
def autocorrelation(op: OperatorBuilder, x: Any) -> Any:
    """How much each row resembles itself at each lag, from a formula for one element."""
    if len(op.shape(x)) != 2:
        op.fail("it needs a matrix")
    rows, length = op.shape(x)

    def term(index: Any, x: Any) -> Any:
        row, lag, time = index
        return x[row, time] * x[row, time + lag]  # Past the end of a row, x is 0.

    return op.compute((rows, op.attr("lags")), term, x, over=[length])


MODEL = """
<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
signal (float[rows, length] x) => (float[rows, 4] y) {
    shaped = com.example.Snake <alpha = 0.5> (x)
    y = com.example.Autocorrelation <lags = 4> (shaped)
}
"""

if __name__ == "__main__":
    lib = tw.compile(onnx.parser.parse_model(MODEL))
    (y,) = lib.run({"x": np.array([[1, -2, 3, 0.5, -1, 2]], np.float32)})
    print(*y[0])
