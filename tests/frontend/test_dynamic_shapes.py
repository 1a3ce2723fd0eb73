import numpy as np
from onnx import TensorProto, numpy_helper

from tests.frontend.graphs import Graph, fails_and_recovers, i64, instructions, kernels, scalar
from tests.models import normal
from tilewright.runtime.program import program


def test_open_dimensions_may_be_0_or_broadcast():
    g = Graph(a=("n", "p"), b=("m", 4), c=("q",))
    total = g("Add", "a", "b", name="sum")
    g("ReduceSum", g("Where", g("Less", total, "c"), "a", "c"), i64(0))
    g("Softmax", total)
    sizes = [(3, 4, 3, 4), (1, 1, 5, 4), (5, 4, 1, 1), (0, 1, 1, 4), (1, 4, 0, 1), (1, 1, 1, 1)]
    feeds = [g.feed(n=n, p=p, m=m, q=q) for n, p, m, q in sizes]
    lib = g.check(*feeds)
    for bad in ((2, 4), (3, 2), (0, 4)):
        message = rf"Add node 'sum': cannot broadcast \[{bad[0]}, {bad[1]}\] with \[3, 4\]"
        fails_and_recovers(lib, feeds[0], message, a=normal(*bad))
    # A broadcast shape still follows from the inputs, so one arena serves, and it is known early.
    assert len(instructions(lib, program.Reserve)) == 1
    assert not any(isinstance(x, program.Output) for x in lib.artifact.program.functions[0].body)


def test_shape_arithmetic_leaves_no_kernel():
    g = Graph(x=("batch", "seq", 12), cache=("batch", "past", 12))

    def dim(x, axis):
        return g("Unsqueeze", g("Gather", g("Shape", x), scalar(axis)), i64(0))

    total = g("Cast", g("Add", dim("x", 1), dim("cache", 1)), to=TensorProto.INT32)
    depth = g("Div", dim("x", 2), 3)
    shape = g("Concat", dim("x", 0), g("Cast", total, to=TensorProto.INT64), i64(3), depth, axis=0)
    ones = g("ConstantOfShape", g("Shape", shape), value=numpy_helper.from_array(i64(1)))
    shape = g("Where", g("Equal", shape, g("Neg", ones)), ones, shape)
    heads = g("Reshape", g("Concat", "cache", "x", axis=1), shape)
    g("Reshape", heads, g("Concat", g("Mul", dim(heads, 0), dim(heads, 1)), i64(12), axis=0))
    g.check(g.feed(batch=2, seq=3, past=0), g.feed(batch=1, seq=1, past=9))
    for opt_level in (0, 3):
        lib = g.compile(opt_level=opt_level)
        assert len(kernels(lib)) == 1
        assert not instructions(lib, program.ReadElement)


def test_ranges_and_slices_of_open_dimensions_stay_symbolic():
    g = Graph(ids=("seq",), cache=("past",))
    seq, past = g("Size", "ids"), g("Size", "cache")
    g("Range", past, g("Add", past, seq), 1)
    g("Add", "ids", g("Slice", normal(16), i64(0), g("Shape", "ids")), name="place")
    g("Expand", g("Unsqueeze", "ids", i64(1)), g("Shape", "cache"))
    lib = g.check(*(g.feed(seq=seq, past=past) for seq, past in [(0, 0), (1, 5), (16, 1)]))
    assert not instructions(lib, program.ReadElement)
    fails_and_recovers(lib, g.feed(seq=1, past=1), "'place': cannot broadcast", ids=normal(17))


def test_a_reshape_that_does_not_fit():
    g = Graph(x=("n",))
    g("Relu", g("Reshape", "x", i64(-1, 4), name="rows"))
    lib = g.check(g.feed(n=8), g.feed(n=0))
    message = r"Reshape node 'rows': cannot reshape \[6\] to \[-1, 4\]"
    fails_and_recovers(lib, g.feed(n=8), message, x=normal(6))


def test_a_size_that_cannot_be_allocated():
    g = Graph(x=(1, 1), shape=i64(2, 3), other=i64(4))
    sums = g("CumSum", g("Expand", "x", "shape", name="inner1"), scalar(0), name="inner2")
    g.outputs = [g("ReduceSum", sums), g("ConstantOfShape", "other", name="result")]
    lib = g.check()
    for shape in (i64(2**23, 2**23), i64(2**40, 2**40), i64(2**62, 4)):
        fails_and_recovers(lib, g.feed(), r"node 'inner.': cannot allocate \d+ bytes", shape=shape)
    fails_and_recovers(lib, g.feed(), "node 'result': there is no room", other=i64(2**46))


def test_sizes_from_inputs_that_cannot_be_allocated():
    g = Graph(x=("n", "m", "k"))
    g("ReduceSum", "x", i64(0), name="sum")
    huge = np.empty((0, 2**23, 2**23), np.float32)
    fails_and_recovers(g.compile(), g.feed(n=1, m=2, k=3), "ReduceSum node 'sum': .* bytes", x=huge)
