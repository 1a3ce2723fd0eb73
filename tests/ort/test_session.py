"""One script, run by ONNX Runtime and by Tilewright."""

import numpy as np
import onnx
import onnxruntime
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tilewright import ort
from tilewright.dialects import tir
from tilewright.dialects.relax import shape_of
from tilewright.dialects.symbolic import name_of
from tilewright.frontend import import_model
from tilewright.frontend.building import ties
from tilewright.passes.schedule.choices import digest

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
    monkeypatch.setattr(ties, "_MOST_BROADCASTS", 0)  # As if it had many layers.
    monkeypatch.setattr(ties, "_FEWEST_LAYERS", 0)
    session, run = compiled_once(model, monkeypatch)
    assert [x.shape for x in session.get_inputs()[:4]] == list(map(list, inputs.values()))
    step = {"x": normal(3, 1, 2), "mask": normal(3, 1, 5)}
    _, past = run(**step, states=normal(3, 5, 2), past=normal(3, 1, 2), use_cache=np.array([False]))
    step |= {"states": normal(0, 0, 2), "use_cache": np.array([True])}
    run(**step, past=past)
    with pytest.raises(tw.Error, match=r"'source' is 5 in one input but 4 .* input_shapes"):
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


@pytest.mark.slow
def test_the_layers_of_a_cache_are_compiled_again_with_a_warning_if_they_differ(caplog):
    session = tw.InferenceSession(layers_with_caches().SerializeToString())
    with pytest.raises(tw.Error, match="missing input"):
        session.run(None, {"x": normal(1, 1, 4)})
    for step, again in ((0, []), (1, [True]), (2, [True])):
        check_layers_with_caches(session, step)
        assert ["again" in record.getMessage() for record in caplog.records] == again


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


def test_which_dimensions_stay_equal():
    pair = {"x": ("n", "m"), "z": ("n", "m")}
    assert imported_shapes([node("Concat", "x z", "y", axis=1)], pair) == [["n", "m"], ["n", "m~1"]]
    many = [f"x{k}" for k in range(10)]
    layers = [node("Identity", "x0", "h0")]
    for k in range(1, 10):
        layers += [node("Add", f"h{k - 1} x{k}", f"a{k}"), node("MatMul", f"a{k} m", f"h{k}")]
    many, others = dict.fromkeys(many, ("n", 4)), {"m": (4, 4), "apart": ("n",)}
    assert imported_shapes(layers, many | others) == [["n", 4]] * 10 + [[4, 4], ["n~10"]]
    assert imported_shapes(layers, many | others, {"x0": [None, 4]})[0] == ["dim", 4]
    assert imported_shapes([node("Sum", list(many), "y")], many)[9] == ["n~9", 4]
    cache = dict.fromkeys(many, (2, "n", 4))
    apart = [node("MatMul", f"{name} m", f"{name}m") for name in cache]
    joined = node("Concat", [f"{name}m" for name in cache], "y", axis=1)
    assert imported_shapes([*apart, joined], cache | others)[:10] == [[2, "n", 4]] * 10
    assert imported_shapes([node("Neg", "x0", "y")], cache)[9] == [2, "n~9", 4]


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
