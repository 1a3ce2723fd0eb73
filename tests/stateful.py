"""Small models with states, and a check of their runs against ONNX Runtime's."""

from dataclasses import dataclass

import numpy as np
import onnx

from tests.models import make_model, node, normal, reference

HEADER = '<ir_version: 8, opset_import: ["" : 18]>'


@dataclass
class Stateful:
    model: onnx.ModelProto
    states: dict[str, str]
    steps: list[dict[str, np.ndarray]]
    """The inputs of some runs, in order."""
    start: dict[str, np.ndarray]
    """What a new state should hold at the first of them."""

    def expected(self, held, feeds):
        """ONNX Runtime's outputs other than the states, and the states."""
        names = [x.name for x in self.model.graph.output]
        results = dict(zip(names, reference(self.model, feeds | held)))
        plain = [x for name, x in results.items() if name not in self.states.values()]
        return plain, {name: results[output] for name, output in self.states.items()}

    def check(self, run, state, steps=None, held=None):
        """`run(feeds)` gives the outputs, and updates `state`."""
        held = self.start if held is None else held
        for feeds in self.steps if steps is None else steps:
            wanted, held = self.expected(held, feeds)
            for got, want in zip(run(feeds), wanted, strict=True):
                np.testing.assert_allclose(got, want, rtol=1e-4, atol=1e-5, strict=True)
            assert_holds(state, held)
        return held


def assert_holds(state, held):
    assert list(state) == list(held)
    for name, want in held.items():
        np.testing.assert_allclose(state[name], want, rtol=1e-4, atol=1e-5, strict=True)


def parsed(text):
    return onnx.parser.parse_model(HEADER + text)


def empty(*shape):
    return np.zeros(shape, np.float32)


def decoder():
    """Attention over two caches that Concat extends. `pick` is checked after they are written."""
    model = parsed("""
        decoder (float[b, 2, past, 4] keys, float[b, 2, n, 4] x, float[b, 2, past, 4] values,
                 int64[1] pick) => (float[] all_keys, float[] y, float[] all_values, float[] z) {
            k = Sin(x)  v = Cos(x)
            all_keys = Concat <axis = 2> (keys, k)  all_values = Concat <axis = 2> (values, v)
            t = Transpose <perm = [0, 1, 3, 2]> (all_keys)
            s = MatMul(x, t)  p = Softmax(s)  y = MatMul(p, all_values)
            least = ReduceMin <keepdims = 0> (p)  zero = Cast <to = 7> (least)  at = Add(pick, zero)
            z = Gather <axis = 3> (y, at) }""")
    steps = [
        {"x": normal(2, 2, n, 4, seed=seed), "pick": np.array([1])}
        for seed, n in enumerate([3, 1, 1, 20, 1, 70])
    ]
    start = dict.fromkeys(["keys", "values"], empty(2, 2, 0, 4))
    return Stateful(model, {"keys": "all_keys", "values": "all_values"}, steps, start)


def recurrent():
    """No dimension has a name, so only a broadcast ties the state's batch to the input's."""
    model = parsed("""
        cell (float[?, 3] x, float[?, 3] h, int64 count) => (float[] y, float[] next, int64 more)
        <int64 one = {1}> {
            s = Add(x, h)  next = Tanh(s)  y = Mul(next, h)  more = Add(count, one) }
        """)
    steps = [{"x": normal(2, 3, seed=seed)} for seed in range(3)]
    start = {"h": empty(2, 3), "count": np.array(0)}
    return Stateful(model, {"h": "next", "count": "more"}, steps, start)


def window():
    """Only the last five positions are kept, so they move."""
    model = parsed("""
        window (float[2, n] x, float[2, past] old) => (float[] y, float[] new)
        <int64[1] start = {-5}, int64[1] end = {1000000}, int64[1] axis = {1}> {
            all = Concat <axis = 1> (old, x)  new = Slice(all, start, end, axis)
            y = ReduceSum(all, axis) }""")
    steps = [{"x": normal(2, n, seed=n)} for n in (2, 1, 4, 3)]
    return Stateful(model, {"old": "new"}, steps, {"old": empty(2, 0)})


def merged():
    """As optimum merges a decoder: one branch starts both caches, and one extends the first."""
    model = parsed("""
        merged (float[b, n, 4] x, float[b, m, 4] encoded, float[b, past, 4] own,
                float[b, source, 4] cross, bool[1] use_cache)
            => (float[] y, float[] own_out, float[] cross_out) <int64[1] axis = {1}> {
            y, own_out, cross_out = If(use_cache) <
                then_branch = later () => (float[] y1, float[] own1, float[] cross1) {
                    k1 = Sin(x)  own1 = Concat <axis = 1> (own, k1)  cross1 = Identity(cross)
                    a1 = ReduceSum(own1, axis)  b1 = ReduceSum(cross, axis)  y1 = Add(a1, b1) },
                else_branch = first () => (float[] y2, float[] own2, float[] cross2) {
                    own2 = Sin(x)  cross2 = Cos(encoded)
                    a2 = ReduceSum(own2, axis)  b2 = ReduceSum(cross2, axis)  y2 = Add(a2, b2) }> }
        """)
    steps = [
        {"x": normal(2, n, 4, seed=n), "encoded": normal(2, m, 4), "use_cache": np.array([later])}
        for n, m, later in [(3, 5, False), (1, 5, True), (30, 5, True), (2, 7, False), (4, 7, True)]
    ]
    start = {"own": empty(2, 0, 4), "cross": empty(2, 2, 4)}
    return Stateful(model, {"own": "own_out", "cross": "cross_out"}, steps, start)


def looping():
    """Each turn of a Loop appends what it computes from all the positions before."""
    model = parsed("""
        looping (int64 turns, float[2, 1, 3] x, float[2, past, 3] rows) => (float[] y, float[] all)
        <bool yes = {1}, int64[1] axis = {1}> {
            all, y = Loop(turns, yes, rows, x) <body = turn (int64 i, bool go, float[2, ?, 3] a,
                    float[2, 1, 3] last) => (bool again, float[] b, float[] next) {
                again = Identity(go)  b = Concat <axis = 1> (a, last)
                sum = ReduceSum(b, axis)  next = Sin(sum) }> }""")
    steps = [{"turns": np.array(n), "x": normal(2, 1, 3, seed=n) / 8} for n in (2, 0, 1, 18)]
    return Stateful(model, {"rows": "all"}, steps, {"rows": empty(2, 0, 3)})


def grouped(lengths=((3, 3), (4, 4), (5, 5)), held=0):
    """GroupQueryAttention. `lengths` has both sequences' lengths after each run."""
    attention = node(
        "GroupQueryAttention",
        "q k v keys values last total",
        "y all_keys all_values",
        domain="com.microsoft",
        num_heads=4,
        kv_num_heads=2,
    )
    late = [
        node("ReduceMin", "y", "least", keepdims=0),
        node("Sin", "least", "small"),
        node("Cast", "small", "zero", to=7),
        node("Add", "pick zero", "at"),
        node("Gather", "y at", "z", axis=2),
    ]
    inputs = {"q": (2, "n", 32), "k": (2, "n", 16), "v": (2, "n", 16)}
    inputs |= dict.fromkeys(["keys", "values"], (2, 2, "past", 8))
    inputs |= {"last": ("int32", [2]), "total": ("int32", []), "pick": ("int64", [1])}
    model = make_model([attention, *late], inputs, outputs=["y", "all_keys", "all_values", "z"])
    steps, before = [], 0
    for seed, each in enumerate(lengths):
        n, before = max(each) - before, max(each)
        feeds = {x: normal(2, n, inputs[x][2], seed=3 * seed + i) for i, x in enumerate("qkv")}
        feeds |= {"last": np.array(each, np.int32) - 1, "total": np.array(before, np.int32)}
        steps.append(feeds | {"pick": np.array([0])})
    start = dict.fromkeys(["keys", "values"], empty(2, 2, held, 8))
    return Stateful(model, {"keys": "all_keys", "values": "all_values"}, steps, start)
