import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import compare, on_each_build
from tests.frontend.graphs import Graph, kernels
from tests.models import assert_close, normal, reference

FEATURES, HIDDEN = 5, 11
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}


def weights(op: str, ways: int) -> list:
    width = GATES[op] * HIDDEN
    shapes = (width, FEATURES), (width, HIDDEN), (2 * width,)
    return [normal(ways, *shape, scale=0.4) for shape in shapes]


def layer(g: Graph, op: str, *optional, x="x", direction="forward", **attributes) -> list:
    ways, results = 1 + (direction == "bidirectional"), 2 + (op == "LSTM")
    attributes |= {"results": results, "direction": direction, "hidden_size": HIDDEN}
    return g(op, x, *weights(op, ways), *optional, **attributes)


@on_each_build
def test_sequences_of_different_lengths(build):
    state = (2, "b", HIDDEN)
    g = Graph(14, x=("t", "b", FEATURES), lengths=("int32", ("b",)), h=state, c=state)
    both = {"direction": "bidirectional"}
    layer(g, "LSTM", "lengths", "h", "c", normal(2, 3 * HIDDEN), **both)
    layer(g, "GRU", "lengths", "h", linear_before_reset=1, **both)
    layer(g, "RNN", "lengths", direction="reverse")
    g("ReverseSequence", "x", g("Cast", "lengths", to=7))

    def feed(steps: int, *lengths: int) -> dict:
        return g.feed(t=steps, b=len(lengths)) | {"lengths": np.array(lengths, np.int32)}

    lib = compare(g, build, feed(6, 6, 1, 0, 4), feed(1, 1), feed(5, 2, 3))
    for length in (-1, 4):
        with pytest.raises(tw.Error, match=f"length is {length}, but must be from 0 to 3"):
            lib.run(feed(3, 2, length))


@on_each_build
@pytest.mark.slow
def test_activations_and_other_attributes(build):
    g = Graph(14, x=(4, 2, FEATURES))
    layer(g, "LSTM", clip=0.7, input_forget=1)
    mixed = ["HardSigmoid", "Elu", "Softsign", "Sigmoid", "ScaledTanh", "LeakyRelu"]
    given = {"activation_alpha": [0.3, 0.8, 1.2, 0.1], "activation_beta": [0.4, 0.6]}
    layer(g, "LSTM", direction="bidirectional", activations=mixed, **given)
    layer(g, "GRU", activations=["Sigmoid", "Softplus"], clip=1.5)
    layer(g, "RNN", activations=["Affine"], activation_alpha=[0.5], activation_beta=[0.1])
    layer(g, "RNN", activations=["ThresholdedRelu"], activation_alpha=[0.2], activation_beta=[0.0])
    compare(g, build)


@pytest.mark.slow
def test_batch_first_layout_in_float16():
    """ONNX Runtime has only the other layout, so its answer is transposed."""
    x, h = normal(3, 2, FEATURES), normal(2, 2, HIDDEN)
    plain = Graph(14, x=x, h=h)
    layer(plain, "GRU", None, "h", direction="bidirectional")
    y, last = reference(plain.model(), plain.feed())
    g = Graph(14, x=x.swapaxes(0, 1).astype("e"), h=h.swapaxes(0, 1).astype("e"))
    layer(g, "GRU", None, "h", direction="bidirectional", layout=1)
    g.constants = {name: value.astype("e") for name, value in g.constants.items()}
    want = y.transpose(2, 0, 1, 3).astype("e"), last.swapaxes(0, 1).astype("e")
    assert_close(g.compile().run(g.feed()), want, 3e-3)


def test_only_the_last_state_and_no_steps():
    g = Graph(14, x=("t", 1, FEATURES), h=(1, 1, HIDDEN))
    _, last = layer(g, "RNN", None, "h")
    g.nodes[0].output[0], g.outputs = "", [last]
    lib = compare(g, {}, g.feed(t=3))
    assert sum("matmul" in name for name in kernels(lib)) == 2
    np.testing.assert_array_equal(lib.run(g.feed(t=0))[0], g.feed(t=0)["h"])


def test_refusals():
    g = Graph(14, x=(4, 2, FEATURES + 1))
    layer(g, "GRU")
    g.refused(r"the input has the shape \[4, 2, 6\], but needs \[4, 2, 5\]")
    g = Graph(14, x=(4, 2, FEATURES))
    layer(g, "RNN", activations=["Swish"])
    g.refused("the activation 'Swish' is not supported")
