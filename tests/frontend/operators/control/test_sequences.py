import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper

import tilewright as tw
from tests import models
from tests.frontend.graphs import (
    Graph,
    fails_and_recovers,
    i64,
    instructions,
    kernels,
    on_both_targets,
    scalar,
)
from tests.models import normal
from tilewright.runtime.program import program

INDEX, FLAG = ("int64", ()), ("bool", ())


def as_sequence(info):
    """Declare a subgraph's input or output as a sequence of floats."""
    info.CopyFrom(helper.make_tensor_sequence_value_info(info.name, TensorProto.FLOAT, None))


def loop(g, count, initial, turn):
    """A Loop over one carried sequence, whose next value is `turn(body, index, sequence)`."""
    names = [f"{name}{len(g.nodes)}" for name in ("index", "going", "carried")]
    body = g.inner(**dict(zip(names, (INDEX, FLAG, ()))))
    graph = body.returning(names[1], turn(body, names[0], names[2]))
    as_sequence(graph.input[2])
    return g("Loop", count, scalar(True), initial, body=graph)


def test_lists_leave_nothing_in_the_program():
    g = Graph(x=("n", 6), y=(3,))
    parts = g("SplitToSequence", "x", i64(1, 2, 3), axis=1)
    s = g("SequenceInsert", g("SequenceErase", parts, 0), "y", -1)
    g("Relu", g("SequenceAt", s, 1))
    g("Neg", g("SequenceAt", s, -1))
    g("Exp", g("SequenceAt", g("SequenceConstruct", "x", "y"), g("Sub", g("SequenceLength", s), 2)))
    lib = g.check(g.feed(n=2))
    assert len(kernels(lib)) == 3
    assert not instructions(lib, program.ReadElement)


@pytest.mark.slow
def test_splitting_and_joining(check):
    g = Graph(x=(2, "n", 3), at=INDEX, step=INDEX, widths=("int64", ("k",)), two=("int64", (2,)))
    for given, options in (
        (None, {"keepdims": 0}),
        (None, {}),
        (1, {"keepdims": 0}),
        (2, {}),
        ("step", {}),
        ("widths", {}),
        ("two", {}),
    ):
        s = g("SplitToSequence", "x", given, axis=1, **options)
        g("SequenceAt", s, "at")
        g("SequenceLength", s)
    columns = g("SplitToSequence", "x", axis=1, keepdims=0)
    g("ConcatFromSequence", columns, axis=-1, new_axis=1)
    g("ConcatFromSequence", g("SequenceErase", columns), axis=1)
    given = {"step": scalar(3), "widths": i64(1, 0, 4), "two": i64(2, 3)}
    lib = check(g, *(g.feed(n=5) | given | {"at": scalar(at)} for at in (1, -1, -2)))
    good = g.feed(n=5) | given | {"at": scalar(0)}
    fails_and_recovers(lib, good, "position 2 is out of range for .* length 2", at=scalar(2))
    fails_and_recovers(lib, good, "must be positive, not 0", step=scalar(0))
    for widths in (i64(1, 1), i64(6, -1), i64(*[1 << 62] * 4, 5)):
        fails_and_recovers(lib, good, "must add up to 5", widths=widths)


@pytest.mark.slow
def test_inserting_and_erasing_at_run_time(check):
    g = Graph(x=("n", 3), row=(1, 3), rows=(4, 3), at=INDEX)
    for s in (g("SplitToSequence", "x"), g("SequenceConstruct", "x", "row", "rows")):
        g("ConcatFromSequence", g("SequenceInsert", s, "rows", "at"), axis=0)
        g("SequenceAt", g("SequenceErase", g("SequenceInsert", s, "row"), "at"), 1)
    check(g, *(g.feed(n=3) | {"at": scalar(at)} for at in (0, 2, -2)))


def test_elements_that_may_differ_are_stacked_if_they_do_not():
    g = Graph(x=(6, 2), widths=("int64", ("k",)))
    s = g("SplitToSequence", "x", "widths")
    g("ConcatFromSequence", s, axis=1, new_axis=1)
    g("ConcatFromSequence", s, axis=1)
    lib = g.check(good := g.feed() | {"widths": i64(2, 2, 2)})
    fails_and_recovers(lib, good, "differ along axis 0", widths=i64(1, 2, 3))


@on_both_targets
def test_sequences_grown_in_loops(check):
    g = Graph(x=("n", 3), count=INDEX)
    empty, started = g("SequenceEmpty"), g("SequenceConstruct", "x")

    def scaled(body, index, s):
        return body("SequenceInsert", s, body("Mul", "x", body("Cast", index, to=1)))

    def longer(body, index, s):
        stop = body("Add", index, i64(1))
        return body("SequenceInsert", s, body("Slice", "x", i64(0), stop, i64(1)), 0)

    def from_the_last(body, index, s):
        return body("SequenceInsert", s, body("Tanh", body("SequenceAt", s, -1)))

    g("ConcatFromSequence", loop(g, "count", empty, scaled), axis=0, new_axis=1)
    g("ConcatFromSequence", loop(g, "count", empty, longer), axis=1)
    g("ConcatFromSequence", loop(g, "count", started, from_the_last), axis=1)
    g("SequenceLength", loop(g, g("Sub", "count", 1), started, scaled))
    check(g, *(g.feed(n=n) | {"count": scalar(count)} for n, count in ((2, 4), (1, 1))))


def test_loops_that_erase_or_append_in_some_turns(check):
    g = Graph(x=(6, 3), count=INDEX)

    def in_even_turns(body, index, s):
        a, b = body.inner(), body.inner()
        then = a.returning(a("SequenceInsert", s, a("Mul", "x", a("Cast", index, to=1))))
        even = body("Equal", body("Mod", index, 2), 0)
        return body("If", even, then_branch=then, else_branch=b.returning(s))

    g("SequenceLength", loop(g, "count", g("SequenceEmpty"), in_even_turns))
    g("ConcatFromSequence", loop(g, "count", g("SequenceConstruct", "x"), in_even_turns), axis=1)
    rest = loop(
        g, "count", g("SplitToSequence", "x"), lambda body, _, s: body("SequenceErase", s, 0)
    )
    g("ConcatFromSequence", rest, axis=0)
    check(g, *(g.feed() | {"count": scalar(count)} for count in (0, 1, 5)))


def test_appending_does_not_copy_the_sequence():
    g = Graph(x=(3,), count=INDEX)
    s = loop(g, "count", g("SequenceEmpty"), lambda body, _, s: body("SequenceInsert", s, "x"))
    g("ConcatFromSequence", s, axis=0)
    lib = g.check(good := g.feed() | {"count": scalar(3)})
    assert not [name for name in kernels(lib) if "concat" in name]
    fails_and_recovers(lib, good, "the sequence is empty", count=scalar(0))


@pytest.mark.slow
def test_repeat_interleave_as_pytorch_exports_it():
    g = Graph(x=("b", "n"), repeats=("int64", ("n",)))
    ones = g("ConstantOfShape", g("Shape", "repeats"), value=numpy_helper.from_array(i64(1)))
    columns, counts = g("SplitToSequence", "x", ones, axis=1), g("SplitToSequence", "repeats", ones)

    def turn(body, index, s):
        shape = body("Concat", i64(-1, 1), body("SequenceAt", counts, index), axis=0)
        shape = body("Where", body("Equal", shape, -1), 1, shape)
        column = body("Unsqueeze", body("SequenceAt", columns, index), i64(2))
        return body("SequenceInsert", s, body("Reshape", body("Expand", column, shape), i64(0, -1)))

    g("ConcatFromSequence", loop(g, g("SequenceLength", counts), g("SequenceEmpty"), turn), axis=1)
    x, repeats = normal(2, 4), i64(2, 0, 1, 3)
    (got,) = g.compile().run({"x": x, "repeats": repeats})
    np.testing.assert_array_equal(got, x.repeat(repeats, 1))


def test_mapping(check):
    g = Graph(x=("n", 3), y=(2,), shift=(1,))
    rows, pair = g("SplitToSequence", "x", 2), g("SequenceConstruct", "x", "y")
    for place, s in enumerate((rows, pair)):
        body = g.inner(**dict.fromkeys(names := [f"{x}{place}" for x in "abc"], (None,)))
        graph = body.returning(body("Mul", *names[:2]), body("ReduceSum", body("Add", *names[1:])))
        for info in graph.input:
            info.type.tensor_type.ClearField("shape")
        products, sums = g("SequenceMap", s, s, "shift", body=graph, results=2)
        g("SequenceAt", products, -1)
        g("SequenceAt", sums, 0)
    check(g, g.feed(n=5), g.feed(n=1))


def test_branches_give_sequences(check):
    g = Graph(x=("n", 3), y=(2, 3), z=(4,), flag=FLAG)
    for then, otherwise in ((["x", "z"], ["y", "z"]), (["x"], ["y", "x", "y"])):
        a, b = g.inner(), g.inner()
        branches = {
            "then_branch": a.returning(a("SequenceConstruct", *then)),
            "else_branch": b.returning(b("SequenceConstruct", *otherwise)),
        }
        g("SequenceAt", s := g("If", "flag", **branches), 0)
        g("SequenceAt", s, -1)
    check(g, *(g.feed(n=5) | {"flag": scalar(flag)} for flag in (True, False)))


def test_optionals():
    g = Graph(x=(3,))
    kind = helper.make_tensor_type_proto(TensorProto.FLOAT, [3])
    for optional in (g("Optional", "x"), g("Optional", type=kind)):
        a, b = g.inner(), g.inner()
        then, otherwise = a.returning(a("OptionalGetElement", optional)), b.returning(b("Neg", "x"))
        g("If", g("OptionalHasElement", optional), then_branch=then, else_branch=otherwise)
    g.check()


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda g, s: g("Identity", s), "the output 'Identity.' is a sequence"),
        (lambda g, s: g("Relu", s), "Relu node .* is given a sequence"),
        (lambda g, s: g("SequenceLength", "x"), r"needs a sequence, not <\[2, 3\], f32>"),
        (lambda g, s: g("SequenceAt", s, 2), "position 2 is out of range"),
        (
            lambda g, s: g("SequenceAt", s, "at"),
            r"one dimension at most, not \[2, 3\] and \[4, 5\]",
        ),
        (lambda g, s: g("SequenceInsert", s, "at"), "cannot put int64 in a sequence of float32"),
        (lambda g, s: g("SequenceErase", g("SequenceEmpty"), "at"), "out of range"),
        (lambda g, s: g("ConcatFromSequence", g("SequenceEmpty"), axis=0), "the sequence is empty"),
        (lambda g, s: g("OptionalGetElement", g("Optional")), "the optional is empty"),
    ],
)
def test_refusals(build, message):
    g = Graph(x=(2, 3), y=(4, 5), at=INDEX)
    g.outputs = [build(g, g("SequenceConstruct", "x", "y"))]
    g.refused(message)


def test_an_input_cannot_be_a_sequence():
    model = models.make_model([models.node("SequenceLength", "s", "y")], {"s": ()})
    as_sequence(model.graph.input[0])
    with pytest.raises(tw.Error, match="input 's'"):
        tw.compile(model)


def test_input_shapes_is_advised_only_if_it_can_give_the_elements_one_layout():
    def picked(second):
        g = Graph(a=(2, 3), b=second, position=np.array(1))
        g("SequenceAt", g("SequenceConstruct", "a", "b"), "position")
        return g

    picked((4, 5)).refused(r"not \[2, 3\] and \[4, 5\]; run the model in ONNX Runtime")
    g = picked((4, "m"))
    g.refused("make the other dimensions equal with input_shapes")
    assert g.compile(input_shapes={"b": (4, 3)}).run(g.feed(m=3))[0].shape == (4, 3)
