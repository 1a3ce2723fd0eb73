"""One script, run by ONNX Runtime and by Tilewright."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tilewright import ort
from tilewright.compiler.pipeline import compile_model
from tilewright.dialects import tir
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import name_of
from tilewright.frontend import import_model
from tilewright.passes.schedule.choices import digest
from tilewright.target import parse_target

MODEL = make_model(
    [node("MatMul", "x w", "y"), node("ArgMax", "y", "top", axis=1), node("Neg", "z", "minus")],
    {"x": ("n", 6), "z": ("float64", ("n",))},
    {"w": normal(6, 5)},
    outputs=["y", "top", "minus"],
)
onnx.helper.set_model_props(MODEL, {"labels": "cat dog"})
FEEDS = {"x": normal(3, 6), "z": np.arange(3.0)}


def script(runtime, model):
    options = runtime.SessionOptions()
    options.graph_optimization_level = runtime.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.execution_mode = runtime.ExecutionMode.ORT_SEQUENTIAL
    options.intra_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = runtime.InferenceSession(model, options, providers=["CPUExecutionProvider"])
    tensors = [(x.name, x.type, x.shape) for x in session.get_inputs() + session.get_outputs()]
    facts = tensors, session.get_providers(), session.get_modelmeta().custom_metadata_map
    results = [
        *session.run(None, FEEDS),
        *session.run([], FEEDS),
        *session.run(["top", "y"], input_feed=FEEDS),
        *session.run(None, {"x": FEEDS["x"].tolist(), "z": FEEDS["z"]}),
        *session.run(None, {**FEEDS, "z": np.arange(7.0)}),  # Both are `n`, and they differ.
    ]
    return facts, results


def test_a_script_switches_by_its_import():
    model = MODEL.SerializeToString()
    (facts, results), (want_facts, want) = (
        script(runtime, model) for runtime in (ort, onnxruntime)
    )
    assert facts == want_facts
    assert_close(results, want)


def compiled_once(model, monkeypatch, **options):
    """A function that checks a run against ONNX Runtime. Compiling again would fail."""
    session = tw.InferenceSession(model.SerializeToString(), **options)
    monkeypatch.delattr("tilewright.compiler.pipeline.compile_model")

    def run(**feeds):
        assert_close(outputs := session.run(None, feeds), reference(model, feeds))
        return outputs

    return session, run


def decoder_branch(cached):
    """Attention over an encoder's states, whose keys either come from the cache or fill it."""
    nodes = [
        node("Identity", "past", "keys") if cached else node("Tanh", "states", "keys"),
        node("Transpose", "keys", "turned", perm=[0, 2, 1]),
        node("MatMul", "x turned", "scores"),
        node("Add", "scores mask", "masked"),
        node("MatMul", "masked keys", "mixed"),
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in ("mixed", "keys")]
    return onnx.helper.make_graph(nodes, f"cached_{cached}", [], outputs)


def test_a_merged_decoder_compiles_once(monkeypatch):
    branches = {"then_branch": decoder_branch(True), "else_branch": decoder_branch(False)}
    keys = ("batch", "source", 2)
    inputs = {"x": ("batch", 1, 2), "mask": ("batch", 1, "source"), "states": keys, "past": keys}
    model = make_model(
        [node("If", "use_cache", "y present", **branches)], inputs | {"use_cache": ("bool", (1,))}
    )
    session, run = compiled_once(model, monkeypatch)
    assert [x.shape for x in session.get_inputs()[:4]] == list(map(list, inputs.values()))
    step = {"x": normal(3, 1, 2), "mask": normal(3, 1, 5)}
    _, past = run(**step, states=normal(3, 5, 2), past=normal(3, 1, 2), use_cache=np.array([False]))
    step |= {"states": normal(0, 0, 2), "use_cache": np.array([True])}
    run(**step, past=past)
    with pytest.raises(tw.Error, match="cannot broadcast"):
        session.module.run(step | {"past": normal(3, 4, 2)})


def layers_with_caches():
    """Nine layers, each of which attends to a cache of its own."""
    nodes, state = [], "x"
    for k in range(9):
        nodes += [
            node("Transpose", f"past{k}", f"keys{k}", perm=[0, 2, 1]),
            node("MatMul", f"{state} keys{k}", f"scores{k}"),
            node("Softmax", f"scores{k}", f"shares{k}"),
            node("MatMul", f"shares{k} past{k}", state := f"state{k}"),
        ]
    return make_model(nodes, {"x": (1, 1, 4)} | {f"past{k}": (1, "n", 4) for k in range(9)})


def check_layers_with_caches(session, step):
    """Each cache is `step` longer than the last. ONNX Runtime itself fails unless that is 0."""
    feed = {f"past{k}": normal(1, 2 + k * step, 4, seed=k) for k in range(9)}
    state = x = normal(1, 1, 4)
    for past in feed.values():
        shares = np.exp(np.float64(state) @ past[0].T)
        state = np.float32(shares / shares.sum() @ past)
    assert_close(session.run(None, feed | {"x": x}), [state])


def test_the_layers_of_a_cache_may_differ_in_length(monkeypatch):
    session, _ = compiled_once(layers_with_caches(), monkeypatch)
    for step in range(3):
        check_layers_with_caches(session, step)


def decoder(layers, named=True):
    """Each layer extends a cache of its own, attends to it under one mask, and adds the result.

    Without names, ONNX Runtime cannot plan to reuse a buffer for a tensor of another size.
    """
    nodes = [node("Shape", "h0", "size", end=1), node("Concat", "size rest", "shape", axis=0)]
    inputs = {"h0": ("batch", "new", 4), "mask": ("batch", "new", "total")}
    for k in range(layers):
        inputs |= dict.fromkeys([f"keys{k}", f"values{k}"], ("batch", "past", 4))
        nodes += [
            node("MatMul", f"h{k} w", f"q{k}"),
            node("Concat", f"keys{k} q{k}", f"k{k}", axis=1),
            node("Concat", f"values{k} h{k}", f"v{k}", axis=1),
            node("Transpose", f"k{k}", f"turned{k}", perm=[0, 2, 1]),
            node("MatMul", f"q{k} turned{k}", f"scores{k}"),
            node("Add", f"scores{k} mask", f"masked{k}"),
            node("Softmax", f"masked{k}", f"shares{k}"),
            node("MatMul", f"shares{k} v{k}", f"mixed{k}"),
            node("Reshape", f"mixed{k} shape", f"flat{k}"),
            node("Add", f"h{k} flat{k}", f"h{k + 1}"),
        ]
    inputs = {
        name: tuple(d if named or d == 4 else None for d in shape) for name, shape in inputs.items()
    }
    weights = {"w": normal(4, 4) / 4, "rest": np.array([-1, 4])}
    return make_model(nodes, inputs, weights, outputs=[f"h{layers}", "k0", f"v{layers - 1}"])


@pytest.mark.slow
def test_a_decoder_takes_whatever_broadcasts_or_is_empty(monkeypatch):
    session, _ = compiled_once(decoder(5), monkeypatch)
    caches = [f"{kind}{k}" for k in range(5) for kind in ("keys", "values")]

    def check(h0, mask, cache, **odd):
        shapes = {"h0": h0, "mask": mask} | dict.fromkeys(caches, cache) | odd
        feeds = {name: normal(*x, seed=k) for k, (name, x) in enumerate(shapes.items())}
        assert_close(session.run(None, feeds), reference(decoder(5, named=False), feeds))

    check((2, 3, 4), (2, 3, 8), (2, 5, 4))
    check((2, 1, 4), (1, 1, 6), (2, 5, 4))
    check((2, 3, 4), (2, 3, 3), (1, 0, 4), keys3=(7, 0, 4))  # Empty parts of another batch.
    check((2, 3, 4), (2, 1, 1), (2, 5, 4), keys2=(2, 1, 4), values2=(2, 1, 4))
    check((2, 1, 4), (2, 1, 6), (2, 5, 4), keys1=(2, 0, 4))  # One key for six values.
    check((1, 1, 4), (1, 3, 6), (1, 5, 4), **dict.fromkeys(caches[2:], (1, 3, 4)))
    with pytest.raises(tw.Error, match="Concat"):
        check((2, 3, 4), (2, 3, 8), (2, 5, 4), keys4=(1, 5, 4))


def test_layers_with_dimensions_of_their_own_share_their_kernels():
    target, options = parse_target("llvm"), {"trees": True, "equal_by_name": False}

    def kernels(layers):
        found = []

        def collect(name, module):
            if name == "tir-append-in-place":  # The last pass before scheduling.
                found.extend(x.sym_name.data for x in module.ops if isinstance(x, tir.FuncOp))
                raise InterruptedError

        with pytest.raises(InterruptedError):
            compile_model(decoder(layers), target, {}, 3, after_pass=collect, **options)
        return found

    few, many = kernels(3), kernels(4)
    assert len(many) == len(few)
    assert any("attention" in name for name in many)
    assert not any("softmax" in name for name in many)


def test_an_empty_part_may_differ_in_a_namesake(monkeypatch):
    inputs = dict.fromkeys("abc", ("n", "m"))
    _, run = compiled_once(make_model([node("Concat", "a b c", "y", axis=1)], inputs), monkeypatch)
    for shapes in [(3, 2), (3, 1), (3, 4)], [(1, 0), (3, 2), (5, 0)], [(3, 2), (0, 0), (1, 0)]:
        for turn in range(3):
            run(**{name: normal(*shapes[k - turn], seed=k) for k, name in enumerate("abc")})


@pytest.mark.parametrize(
    ("join", "lengths"), [({"op": "Concat", "axis": 0}, range(10)), ({"op": "Sum"}, [1, 3] * 5)]
)
def test_many_inputs_of_one_shape_compile_once(join, lengths, monkeypatch):
    names, attributes = [f"x{k}" for k in range(10)], {k: join[k] for k in join.keys() - {"op"}}
    nodes = [node(join["op"], names, "h0", **attributes)]
    nodes += [node("MatMul", f"h{k} w", f"h{k + 1}") for k in range(5)]
    model = make_model(nodes, dict.fromkeys(names, ("n", 3, 4)), {"w": normal(4, 4)})
    _, run = compiled_once(model, monkeypatch)
    run(**{name: normal(n, 3, 4, seed=k) for k, (name, n) in enumerate(zip(names, lengths))})


def test_branches_with_the_same_names_hold_different_dimensions_equal(monkeypatch):
    branches = {
        name: onnx.parser.parse_graph(
            f"b () => (float[?, ?] o) {{ o = Concat<axis={axis}>(x, z) }}"
        )
        for axis, name in enumerate(["then_branch", "else_branch"])
    }
    inputs = {"c": ("bool", ()), "x": ("n", "m"), "z": ("n", "m")}
    _, run = compiled_once(make_model([node("If", "c", "y", **branches)], inputs), monkeypatch)
    run(c=np.array(True), x=normal(3, 2), z=normal(5, 2))
    run(c=np.array(False), x=normal(3, 2), z=normal(3, 4))


def test_dimensions_of_one_name_broadcast(monkeypatch):
    model = make_model([node("Sub", "x z", "y")], {"x": ("n", "n"), "z": ("n", "n")})
    session, run = compiled_once(model, monkeypatch)
    assert session.get_outputs()[0].shape == ["n", "n"]
    for x, z in [((2, 3), (2, 3)), ((1, 3), (4, 1)), ((5, 1), (1, 0))]:
        run(x=normal(*x), z=normal(*z, seed=1))
    with pytest.raises(tw.Error, match="cannot broadcast"):
        session.run(None, {"x": normal(2, 3), "z": normal(2, 4)})


def test_declared_names_may_look_numbered(monkeypatch):
    model = make_model([node("Sub", "x z", "y")], {"x": ("a~1", "~1"), "z": ("a", "~1")})
    session, run = compiled_once(model, monkeypatch)
    assert session.get_outputs()[0].shape[1] == "~1"
    run(x=normal(1, 3), z=normal(4, 1, seed=1))


def test_a_tuning_record_fits_whichever_namesake_a_kernel_has():
    def keys(inputs):
        model, found = make_model([node("Exp", "z", "y")], inputs), set()

        def collect(name, module):
            if name == "relax-fuse":
                found.update(
                    digest(tir.read_kernel(x)) for x in module.ops if isinstance(x, tir.FuncOp)
                )

        lib = tw.compile(model, equal_by_name=False, after_pass=collect)
        return lib.inputs[-1].shape, found

    (shape, alone), (other, second) = keys({"z": ("n",)}), keys({"x": ("n",), "z": ("n",)})
    assert shape != other
    assert len(alone) == 1
    assert alone == second


def imported_shapes(nodes, inputs, input_shapes=None):
    module = import_model(make_model(nodes, inputs), input_shapes or {}, equal_by_name=False)
    arguments = module.body.block.last_op.body.block.args
    return [[name_of(dim) or dim for dim in shape_of(x)] for x in arguments]


def test_only_namesakes_that_must_be_equal_are_tied():
    pair, join = {"x": ("n", "m"), "z": ("n", "m")}, [node("Concat", "x z", "y", axis=1)]
    assert imported_shapes([node("MatMul", "x z", "y")], {"x": (2, "n"), "z": ("n", "n")}) == [
        [2, "n"],
        ["n", "n~2"],
    ]
    assert imported_shapes(join, {"x": ("n", 2), "z": ("n", 3)}) == [["n", 2], ["n", 3]]
    for nodes in (join, [node("Add", "x z", "y")]):
        assert imported_shapes(nodes, pair) == [["n", "m"], ["n~1", "m~1"]]


def test_a_loop_that_never_runs_needs_nothing_equal(monkeypatch):
    body = onnx.parser.parse_graph("""
        body (int64 i, bool c) => (bool go, float s)
        { go = Identity(c)  s = MatMul(x, z) }""")
    model = make_model(
        [node("Loop", ["turns", ""], "y", body=body)],
        {"turns": ("int64", ()), "x": ("n",), "z": ("n",)},
    )
    _, run = compiled_once(model, monkeypatch)
    run(turns=np.array(2), x=normal(3), z=normal(3, seed=1))
    run(turns=np.array(0), x=normal(3), z=normal(4))


def test_a_library_and_the_thread_count(tmp_path):
    tw.compile(MODEL).export_library(tmp_path / "m.tar")
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 3
    session = tw.InferenceSession(tmp_path / "m.tar", sess_options=options)
    np.testing.assert_array_equal(session.run(["minus"], FEEDS), [-FEEDS["z"]])
    ((context, _),) = session.module.runner._idle[0]
    assert context.native.threads == 3
    with pytest.raises(tw.Error, match="dimension 'n' is 3"):
        session.run(None, {**FEEDS, "z": np.arange(7.0)})
    with pytest.raises(tw.Error, match="no output 'absent'"):
        session.run(["absent"], FEEDS)
    with pytest.raises(tw.Error, match="must be a list"):
        session.run("y", FEEDS)
    with pytest.raises(tw.Error, match="missing input 'z'"):
        session.run(None, {"x": FEEDS["x"]})
    with pytest.warns(UserWarning, match="'TensorrtExecutionProvider' is not available"):
        session = tw.InferenceSession(tmp_path / "m.tar", providers=["TensorrtExecutionProvider"])
    assert session.get_providers() == ["CPUExecutionProvider"]


@pytest.mark.cuda
def test_the_cuda_provider():
    model, providers = MODEL.SerializeToString(), ort.get_available_providers()
    session = tw.InferenceSession(model, providers=providers)
    assert session.get_providers() == ["CUDAExecutionProvider"]
    assert_close(session.run(None, FEEDS), onnxruntime.InferenceSession(model).run(None, FEEDS))
    with pytest.raises(tw.Error, match="CUDA_VISIBLE_DEVICES"):
        tw.InferenceSession(model, providers=[(providers[0], {"device_id": 1})])


@pytest.mark.cuda
@pytest.mark.slow
def test_layers_with_dimensions_of_their_own_on_a_gpu():
    model = layers_with_caches().SerializeToString()
    session = tw.InferenceSession(model, providers=["CUDAExecutionProvider"])
    check_layers_with_caches(session, step=1)
