import numpy as np
import onnx
import pytest
from onnx import TensorProto, numpy_helper

from tests.frontend.graphs import Graph, f32, fails_and_recovers, i64, scalar
from tests.models import normal

END = 2**63 - 1


@pytest.mark.parametrize("shape", [(4, 1, 6), ("n", 1, "m")])
def test_rearrangements(shape):
    g = Graph(x=shape)
    g("Reshape", "x", i64(0, -1))
    g("Flatten", "x", axis=-1)
    g("Unsqueeze", g("Squeeze", "x", i64(-2)), i64(-1, 0))
    g("Transpose", "x")
    g("Concat", "x", g("Neg", "x"), "x", axis=-1)
    g("Split", "x", axis=2, num_outputs=2, results=2)
    g("Tile", "x", i64(2, 3, 1))
    g("Expand", "x", i64(2, 1, 5, 1))
    g("Slice", "x", i64(1, -1), i64(END, -END), i64(0, 2), i64(2, -2))
    g("Slice", "x", i64(-3), i64(5), i64(-1))
    g("Size", "x")
    g("Shape", "x", start=-2)
    g("Trilu", g("Squeeze", "x", i64(1)), scalar(1))
    g("Trilu", g("Transpose", "x", perm=[1, 0, 2]), upper=0)
    g("EyeLike", g("Flatten", "x"), k=1, dtype=TensorProto.INT64)
    sizes = [(4, 6), (1, 2), (9, 19)] if "n" in shape else [(4, 6)]
    g.check(*(g.feed(n=n, m=m) for n, m in sizes))


def test_pad():
    g = Graph(19, x=(2, "n", 5), fill=(), amounts=i64(2, -1, 0, 3))
    g("Pad", "x", i64(0, 1, -2, 1, 0, 3), "fill")
    g("Pad", "x", "amounts", None, i64(1, 2))
    for mode in ("reflect", "edge", "wrap"):
        g("Pad", "x", i64(0, 2, 1, 0, 1, 4), mode=mode)
    g("Pad", "x", "amounts", None, i64(1, 2), mode="edge")
    g.check(g.feed(n=3), g.feed(n=8))


def test_blocks_between_depth_and_space():
    g = Graph(x=(2, 8, "h", 6))
    g("DepthToSpace", "x", blocksize=2)
    g("DepthToSpace", "x", blocksize=2, mode="CRD")
    g("SpaceToDepth", "x", blocksize=3, name="cut")
    lib = g.check(g.feed(h=3), g.feed(h=9))
    fails_and_recovers(lib, g.feed(h=3), r"'cut': cannot cut \[2, 8, 4, 6\]", x=normal(2, 8, 4, 6))


def test_constants():
    g = Graph(x=(2,))
    g("Constant", value_floats=[1.5, 2])
    g("Constant", value_int=7)
    g("Add", "x", g("Constant", value=numpy_helper.from_array(normal(30, 2))))
    g("ConstantOfShape", i64(2, 0))
    g("ConstantOfShape", i64(3), value=numpy_helper.from_array(i64(4)))
    g("Range", 1.0, 2.0, 0.3)
    g("Range", 10, 3, -3)
    g.check()


def test_operands_that_were_attributes():
    g = Graph(9, x=(4, 1, 6))
    g("Slice", "x", starts=[1], ends=[-1], axes=[2])
    g("Pad", "x", pads=[1, 0, 0, 0, 0, 2], value=3.0)
    g("Split", "x", split=[1, 3], results=2)
    g("Unsqueeze", g("Squeeze", "x"), axes=[0])
    g("ReduceSum", "x", axes=[0])
    g.check()


def test_reshape_to_a_shape_from_data():
    g = Graph(x=("n", 6), shape=i64(0, 0, 0))
    g("Softmax", g("Reshape", "x", "shape", name="fold"))
    cases = [(4, (2, 3, 4)), (4, (0, -1, 2)), (1, (-1, 1, 1)), (0, (0, 2, 3)), (2, (1, 0, -1))]
    feeds = [g.feed(n=n) | {"shape": i64(*shape)} for n, shape in cases]
    lib = g.check(*feeds)
    for bad in [(5, 5, 1), (-1, -1, 2), (-2, 3, -4), (5, -1, 1), (4, 6, 0), (2**32, 2**32, 24)]:
        message = rf"Reshape node 'fold': cannot reshape \[4, 6\] to \[{bad[0]}, {bad[1]}, {bad[2]}"
        fails_and_recovers(lib, feeds[0], message, shape=i64(*bad))


def test_slice_with_bounds_from_data():
    g = Graph(x=(3, "n"), start=i64(0), end=i64(0), step=i64(1))
    g("Relu", g("Slice", "x", "start", "end", i64(1), "step", name="cut"))
    bounds, steps = (-END - 1, -11, -3, 0, 2, 9, END - 1), (1, 3, -1, -2, 50)
    feeds = [
        g.feed(n=n) | {"start": i64(start), "end": i64(end), "step": i64(step)}
        for n in (0, 9)
        for start in bounds
        for end in bounds[::2]
        for step in steps
    ]
    fails_and_recovers(g.check(*feeds), feeds[0], "'cut': a step must not be 0", step=i64(0))


def test_other_sizes_from_data():
    g = Graph(x=(3, 1), shape=i64(1, 4), parts=i64(1, 2), k=scalar(-1), depth=scalar(2))
    g("Trilu", g("Expand", "x", "shape", name="grow"), "k")
    g("ConstantOfShape", "shape")
    g("Tile", "x", "shape")
    g("Split", "x", "parts", results=2, name="cut")
    g("OneHot", i64(0, 1, 5), "depth", f32(0, 1))
    good = g.feed()
    others = {"shape": i64(3, 20), "parts": i64(3, 0), "k": scalar(2**40), "depth": scalar(7)}
    lib = g.check(good, good | others, good | {"shape": i64(1, 0)})
    fails_and_recovers(lib, good, r"'grow': cannot broadcast \[3, 1\] with \[2,", shape=i64(2, 2))
    fails_and_recovers(lib, good, r"\[1, -2\] must not be negative", shape=i64(1, -2))
    fails_and_recovers(lib, good, r"'cut': the lengths \[2, 2\] do not add up", parts=i64(2, 2))


@pytest.mark.parametrize("dtype", ["int64", "float32"])
def test_range_from_data(dtype):
    g = Graph(**dict.fromkeys(("start", "limit", "delta"), scalar(0, dtype)))
    g("Range", *g.inputs, name="count")
    cases = [(0, 5, 1), (10, -7, -4), (3, 3, 2), (5, 0, 1), (-2, 100, 3.5)]
    feeds = [dict(zip(g.inputs, (np.array(x).astype(dtype) for x in case))) for case in cases]
    lib = g.check(*feeds)
    fails_and_recovers(lib, feeds[0], "'count': delta must not be 0", delta=scalar(0, dtype))
    fails_and_recovers(lib, feeds[0], "Range node 'count': .* bytes", limit=scalar(2**60, dtype))


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [("int64", (0, 2**60 + 1, 2**59)), ("int32", (2**31 - 1, -(2**31), -(2**30)))],
)
def test_the_length_of_a_range_of_integers_is_exact(dtype, bounds):
    g = Graph(**{name: scalar(x, dtype) for name, x in zip(("start", "limit", "delta"), bounds)})
    g("Range", *g.inputs)
    assert g.compile().run(g.feed())[0].tolist() == list(range(*bounds))


def test_a_range_whose_step_is_an_open_dimension():
    g = Graph(x=("n",))
    g("Range", 2, 11, size := g("Size", "x"))
    g("Range", size, 2, g("Neg", size))
    g.check(*(g.feed(n=n) for n in (1, 2, 3, 4, 12)))


@pytest.mark.parametrize(
    ("op", "operands", "message"),
    [
        ("Reshape", [i64(4, -1)], r"cannot reshape \[2, 3\] to \[4, -1\]"),
        ("Squeeze", [i64(0)], "cannot squeeze axis 0"),
        ("Unsqueeze", [i64(1, 1)], "repeat"),
        ("Pad", [i64(-2, 0, -1, 0)], "crop more than there is"),
        ("Split", [i64(1, 1)], "2 lengths for 1 outputs"),
        ("Tile", [i64(2)], "the repeats must have 2 elements, not 1"),
        ("Pad", [i64(1, 1)], "the pads must have 4 elements, not 2"),
        ("Slice", [i64(0, 0), i64(1)], "the ends must have 2 elements, not 1"),
        ("Reshape", ["open"], "the length of a shape-like input must be known"),
    ],
)
def test_errors_name_the_node(op, operands, message):
    g = Graph(x=(2, 3), open=("int64", ("n",)))
    g(op, "x", *operands, name="culprit")
    g.refused(f"{op} node 'culprit': .*{message}")


def test_a_sparse_constant():
    parts = map(onnx.numpy_helper.from_array, (np.array([5, 7], np.float32), i64(1, 4)))
    g = Graph(x=(2, 3))
    g("Add", "x", g("Constant", sparse_value=onnx.helper.make_sparse_tensor(*parts, [2, 3])))
    (got,) = g.compile().run({"x": np.ones((2, 3), np.float32)})
    assert got.tolist() == [[1, 6, 1], [1, 8, 1]]


def _reshape_like(shape, *more, **attributes):
    g = Graph(x=shape, like=("a", "b"))
    g("Reshape", "x", g("Concat", g("Shape", "like"), i64(*more), axis=0), **attributes)
    return g


@pytest.mark.parametrize("more", [(), (-1,)])
def test_an_open_dimension_of_0_is_refused_where_onnx_would_copy_another(more):
    g = _reshape_like(("n", 4), *more)
    good = g.feed(n=3, a=3, b=4)
    lib = g.check(good, g.feed(n=3, a=2, b=6))
    bad = g.feed(n=0, a=2 if more else 0, b=0)
    message = "dimension 1 .* replace by 4; that is a limit of Tilewright; set allowzero=1"
    fails_and_recovers(lib, good, message, **bad)


def test_an_open_dimension_of_0_stays_where_onnx_has_no_other_answer():
    g = _reshape_like(("n", 4), allowzero=1)
    g.check(g.feed(n=0, a=0, b=0))
    g = _reshape_like(("n", 4))
    lib = g.check(g.feed(n=0, a=0, b=7))
    assert lib.run(g.feed(n=0, a=2, b=0))[0].shape == (2, 0)


def test_concat_skips_an_empty_part_whatever_its_other_dimensions():
    g = Graph(past=("p", "k"), other=("q", "j"), y=(2, 3))
    g("Concat", "past", "y", axis=0)
    g("Concat", "other", "y", "past", axis=0)
    good = g.feed(p=0, k=8, q=0, j=5)
    lib = g.check(good, g.feed(p=2, k=3, q=0, j=5), input_shapes={"other": ("q", 5)})
    fails_and_recovers(lib, good, r"\[1, 8\], but needs \[1, 3\]", past=normal(1, 8))
    fails_and_recovers(lib, good, r"\[1, 5\], but needs \[1, 3\]", other=normal(1, 5))
    g.check(good, input_shapes={"past": (0, 8), "other": (0, 5)})


def test_concat_skips_an_empty_first_part_although_every_dimension_is_open():
    g = Graph(past=("a", "p", "b"), x=("n", "t", "m"))
    g("Concat", "past", g("Neg", "x"), "past", axis=1)
    pairs = [((0, 0, 0), (2, 3, 4)), ((2, 1, 4), (2, 3, 4)), ((2, 1, 4), (1, 0, 5))]
    lib = g.check(*(feeds := [{"past": normal(*a), "x": normal(*b)} for a, b in pairs]))
    fails_and_recovers(lib, feeds[1], "an input has the shape", past=normal(1, 1, 4))


def test_concat_skips_an_empty_first_part_whose_dimensions_are_computed():
    g = Graph(shape=i64(0, 5), x=("n", "m"), y=("a", "b"), end=i64(0))
    g("Concat", g("ConstantOfShape", "shape"), "x", axis=0)
    g("Concat", g("Slice", "y", i64(0), "end"), g("Concat", "x", "x", axis=1), axis=0)
    filled = {**g.feed(n=2, m=3, a=2, b=6), "shape": i64(1, 3), "end": i64(1)}
    g.check(g.feed(n=2, m=3, a=2, b=5), filled)


def test_a_loop_appends_to_a_constant_with_no_rows_and_no_columns():
    g = Graph(x=("n", "m"), count=np.array(3))
    h = g.inner(i=np.array(0), going=np.array(True), rows=("r", "c"))
    body = h.returning("going", h("Concat", "rows", "x", axis=0))
    g("Loop", "count", None, np.zeros((0, 0), np.float32), body=body)
    g.check(*({**g.feed(n=2, m=3), "count": np.array(count)} for count in (3, 1, 0)))


def test_constants_stay_known_in_a_shape_that_is_partly_data():
    g = Graph(x=("n", 3), k=i64(2))
    g("Tile", "x", g("Concat", "k", i64(1), axis=0))
    g("ConstantOfShape", g("Concat", "k", i64(5), axis=0))
    g("Reshape", "x", g("Concat", "k", i64(-1, 3), axis=0))
    lib = g.check(g.feed(n=4), {**g.feed(n=3), "k": i64(3)})
    assert [x.shape[-1] for x in lib.outputs] == [3, 5, 3]


def test_a_pad_from_data_as_pytorch_writes_it_leaves_the_other_axes_known():
    g = Graph(x=(2, 3, "n"), k=i64(2))
    last_first = g("Concat", g("Concat", i64(1), "k", axis=0), i64(0, 0, 0, 0), axis=0)
    pairs = g("Slice", g("Reshape", last_first, i64(-1, 2)), i64(-1), i64(-9), i64(0), i64(-1))
    g("Pad", "x", g("Cast", g("Reshape", g("Transpose", pairs), i64(-1)), to=7), mode="reflect")
    assert g.check(g.feed(n=4)).outputs[0].shape[:2] == (2, 3)


def bags(position_is_data: bool) -> Graph:
    """Sums the rows between each two offsets, as `torch.nn.EmbeddingBag` does."""
    g = Graph(x=("n", 3), offsets=i64(0, 2, 2, 5), count=np.array(3))
    h = g.inner(i=np.array(0), going=np.array(True), k=i64(0))
    at = "k" if position_is_data else h("Unsqueeze", "i", i64(0))
    start = h("Slice", "offsets", at, h("Add", at, i64(1)))
    end = h("Slice", "offsets", h("Add", at, i64(1)), h("Add", at, i64(2)))
    total = h("ReduceSum", h("Slice", "x", start, end, name="bag"), i64(0), keepdims=0)
    body = h.returning("going", h("Add", "k", i64(1)), total)
    g("Loop", "count", None, i64(0), body=body, results=2)
    return g


@pytest.mark.parametrize("position_is_data", [False, True])
def test_a_slice_of_constant_span_serves_as_a_bound(position_is_data):
    g = bags(position_is_data)
    lib = g.check(g.feed(n=5))
    message = r"'bag': a shape-like input has 0 elements, but needs 1"
    fails_and_recovers(lib, g.feed(n=5), message, count=np.array(4))


def test_input_shapes_is_advised_only_where_it_fixes_a_shapes_length():
    g = Graph(x=(6,), y=("n",))
    g("Reshape", "x", g("Cast", "y", to=7))
    g.refused("must be known; fix the open dimensions with input_shapes")
    g = Graph(x=(6,))
    g("Reshape", "x", g("Reshape", g("NonZero", "x"), i64(-1)))
    g.refused("must be known, not computed during the run; Reshape the input")
