import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime import samples
from tests.runtime.samples import executor

A, B = normal(3, 4, seed=1), normal(3, 4, seed=2)
FEED = {"image": normal(*samples.IMAGE)}


def outputs(graph: tw.GraphModule) -> list[np.ndarray]:
    return [graph.get_output(index).numpy() for index in range(graph.get_num_outputs())]


def classify(graph: tw.GraphModule) -> list[np.ndarray]:
    graph.run(**FEED)
    return outputs(graph)


def wanted(seed: int = 0) -> list[np.ndarray]:
    return reference(samples.network_model(seed), FEED)


def test_raw_functions_outlive_their_module(target: str) -> None:
    raw = tw.Module.from_artifact(samples.network(target=target).artifact)["default"](
        tw.device(target)
    )
    set_input, run, get_output = raw["set_input"], raw["run"], raw["get_output"]
    del raw
    set_input("image", tw.tensor(FEED["image"]))
    run()
    assert_close([get_output(0).numpy()], wanted())


def test_inputs_are_copied_by_name_index_or_keyword(target: str) -> None:
    graph, a = executor(samples.arithmetic(target)), A.copy()
    graph.set_input("a", a, b=B)
    a[:] = 0
    graph.run()
    assert_close(outputs(graph), [A + B, A * B])
    graph.set_input(1, np.asfortranarray(A))
    graph.set_input(key="a", value=graph.get_output("sum"))
    graph.run()
    assert_close(outputs(graph), [A + B + A, (A + B) * A])
    assert_close([graph.get_input("b").numpy()], [A])
    assert (graph.get_input_names(), graph.get_output_index("product")) == (["a", "b"], 1)


def test_inputs_may_be_named_key_and_value() -> None:
    model = make_model([node("Sub", "key value", "y")], {"key": A, "value": B})
    graph = executor(tw.compile(model))
    graph.set_input(key=A, value=B)
    graph.run()
    assert_close(outputs(graph), [A - B])


def test_get_output_copies_to_a_given_tensor(target: str) -> None:
    graph, out = executor(samples.arithmetic(target)), np.empty_like(A)
    graph.run(a=A, b=B)
    graph.get_output(1, out)
    graph.run(a=B, b=B)
    assert_close([out], [A * B])


def test_output_shapes_need_no_run(target: str) -> None:
    assert executor(samples.network(target=target)).get_output_shapes() == [(1, 10)]
    graph = executor(samples.arithmetic(target))
    with pytest.raises(tw.Error, match="input 'a' has open dimensions and is not set"):
        graph.get_output_shapes()
    for rows in (3, 0, 2):
        graph.set_input(a=A[:rows], b=B[:rows])
        assert graph.get_output_shapes() == [(rows, 4)] * 2
        graph.run()
        assert_close(outputs(graph), [(A + B)[:rows], (A * B)[:rows]])


def test_shapes_that_depend_on_the_data_need_a_run(target: str) -> None:
    graph = executor(samples.nonzero(target))
    graph.set_input(x=[0, 1, 1])
    with pytest.raises(tw.Error, match="output 'where' depends on the data; call run"):
        graph.get_output_shapes()
    graph.run()
    assert graph.get_output_shapes() == [(1, 2), (3,)]
    graph.set_input(x=[1, 1, 1])
    with pytest.raises(tw.Error, match="depends on the data"):
        graph.get_output_shapes()
    graph.run()
    assert graph.get_output("where").numpy().tolist() == [[0, 1, 2]]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.set_input("c", A), "no input 'c'; use an index below 2, or one of 'a', 'b'"),
        (lambda g: g.set_input(2, A), "no input 2"),
        (lambda g: g.set_input({"a": A}), "a dict is not a name or an index"),
        (lambda g: g.set_input(a=A.astype("int32")), "'a' must be float32"),
        (lambda g: g.set_input(a=A.T), "size 3 on axis 1, not 4"),
        (lambda g: g.run(a=A), "input 'b' is not set"),
        (lambda g: g.run(a=A, b=B[:1]), "3 in input 'a' .* 1 in input 'b'"),
        (lambda g: g.get_output(0), "call run first"),
        (lambda g: g.get_output(-1), "no output -1"),
        (lambda g: g.benchmark(repeat=0), "at least 1"),
        (lambda _: tw.GraphModule(samples.arithmetic()), r"pass lib\['default'\]\(device\)"),
        (lambda g: tw.DebugGraphModule(g.module), "debug_create"),
        (lambda _: samples.arithmetic()["default"](tw.device("cuda", 99)), "cuda:99"),
    ],
)
def test_mistakes_are_errors_and_do_no_harm(mistake, message: str, target: str) -> None:
    graph = executor(samples.arithmetic(target))
    with pytest.raises(tw.Error, match=message):
        mistake(graph)
    graph.run(a=A, b=B)
    assert_close(outputs(graph), [A + B, A * B])


def test_a_failed_run_leaves_no_stale_output(target: str) -> None:
    graph = executor(samples.lookup(target))
    graph.run(ids=[1])
    with pytest.raises(tw.Error, match="Gather_rows"):
        graph.run(ids=[9])
    with pytest.raises(tw.Error, match="has no value"):
        graph.get_output(0)


def test_benchmark_reports_each_repeat(target: str) -> None:
    result = executor(samples.arithmetic(target)).benchmark(
        tw.device(target), repeat=3, number=2, a=A, b=B
    )
    low, middle, high = sorted(result.results)
    assert (result.min, result.median, result.max) == (low, middle, high)
    assert (result.mean, result.std) == (np.mean(result.results), np.std(result.results))


def test_executors_share_weights_and_run_at_once(target: str) -> None:
    lib = samples.network(target=target)
    graphs = [executor(lib) for _ in range(3)]
    for name, weight in lib.get_params().items():
        assert all(np.shares_memory(graph.get_input(name), weight) for graph in graphs)

    def run_often(seed: int) -> None:
        feed = {"image": normal(*samples.IMAGE, seed=seed)}
        expected = lib.run(feed)
        for _ in range(100 if target == "llvm" else 5):
            graphs[seed].run(**feed)
            assert_close(outputs(graphs[seed]), expected, 1e-6)

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(run_often, range(3)))


def test_load_params_changes_only_its_own_executor(target: str) -> None:
    lib = samples.network(opt_level=0, target=target)
    changed, other = executor(lib), executor(lib)
    classify(changed)
    changed.load_params(tw.save_param_dict(samples.network_weights(seed=7)))
    assert_close(classify(changed), wanted(seed=7))
    assert_close(classify(other), wanted())
    assert_close(lib.run(FEED), wanted())


def test_weights_are_copied_and_a_bad_set_changes_none(target: str) -> None:
    graph, weights = (
        executor(samples.network(opt_level=0, target=target)),
        samples.network_weights(seed=7),
    )
    with pytest.raises(tw.Error, match=r"weight 'bias' must be float32\[10\], but is float32\[9"):
        graph.load_params({**weights, "bias": normal(9)})
    assert_close(classify(graph), wanted())
    graph.set_input(**weights)
    weights["dense"][:] = 0
    assert_close(classify(graph), wanted(seed=7))


def test_weights_in_another_layout_are_refused(target: str) -> None:
    graph = executor(samples.network(target=target))
    key, packed = next(
        item for item in samples.network(target=target).get_params().items() if "@" in item[0]
    )
    name = key.rpartition("@")[0]
    for foreign in (name, f"{name}@0123abcd"):
        with pytest.raises(tw.Error, match="is not laid out for this code"):
            graph.load_params(tw.save_param_dict({foreign: packed}))


def test_the_weights_of_other_builds_are_refused_as_such() -> None:
    plain, packed = samples.network(opt_level=0), samples.network()
    narrow = tw.compile(samples.network_model(), "llvm -vector-width=128 -num-cores=1")
    for lib, other in ((packed, plain), (plain, packed), (packed, narrow)):
        foreign = {k: v for k, v in other.get_params().items() if k.startswith("dense")}
        with pytest.raises(tw.Error, match=r"weight 'dense.* is not laid out .* needs 'dense"):
            executor(lib).load_params(foreign)


def test_weights_that_go_with_other_scalars_are_refused() -> None:
    def model(seed: int, scale: float):
        nodes = [node("MatMul", "x w", "p"), node("Tanh", "p", "t"), node("Mul", "t scale", "y")]
        weights = {"w": normal(24, 32, seed=seed), "scale": np.float32(scale)}
        return make_model(nodes, {"x": (8, 24)}, weights)

    graph, feed = executor(tw.compile(model(0, 2))), {"x": normal(8, 24)}
    with pytest.raises(tw.Error, match="use get_params of the same build"):
        graph.load_params(tw.compile(model(1, 3)).get_params())
    graph.load_params(tw.compile(model(1, 2)).get_params())
    graph.run(**feed)
    assert_close(outputs(graph), reference(model(1, 2), feed))


def test_missing_weights_are_named_until_they_are_loaded(target: str) -> None:
    params = samples.network(target=target).get_params()
    first, *rest = params
    code = samples.network(target=target)["remove_params"]()
    assert code.get_params() == {}
    with pytest.raises(tw.Error, match=f"weights are missing: '{first}', '{rest[0]}'"):
        code.run(FEED)
    graph = executor(code)
    graph.load_params({key: params[key] for key in rest})
    with pytest.raises(tw.Error, match=f"weights are missing: '{first}';"):
        classify(graph)
    graph.load_params(tw.save_param_dict(params))
    assert_close(classify(graph), wanted())


def test_the_three_part_form(target: str) -> None:
    graph_json, code, params = samples.network(target=target)
    graph = tw.GraphModule.create(graph_json, code, tw.device(target))
    graph.set_input(**params)
    assert_close(classify(graph), wanted())
    assert all(np.shares_memory(graph.get_input(key), params[key]) for key in params)
    with pytest.raises(tw.Error, match="does not describe this code"):
        tw.GraphModule.create(samples.arithmetic(target).get_graph_json(), code, tw.device(target))


def test_zero_copy_uses_the_callers_memory() -> None:
    graph = executor(samples.arithmetic())
    a, total = samples.unaligned(A, offset=4), samples.unaligned(A, offset=12)
    product = tw.empty((3, 4))
    graph.set_input_zero_copy(0, a, b=tw.tensor(B))
    graph.set_output_zero_copy("sum", total, product=product)
    for _ in range(2):
        a += 1
        graph.run()
        assert_close([total, product.numpy()], [a + B, a * B])
    assert np.shares_memory(graph.get_output(0), total)
    before = a.copy()
    graph.run(a=B)  # A copied input must not land in the memory that was lent.
    assert_close([a, total], [before, B + B])


@pytest.mark.parametrize("middle", ["Relu", "Identity"])
def test_zero_copy_through_reshapes(middle: str) -> None:
    nodes = [node("Reshape", "x flat", "a"), node(middle, "a", "b"), node("Reshape", "b tall", "y")]
    graph = executor(tw.compile(make_model(nodes, {"x": A}, {"flat": [12], "tall": [6, 2]})))
    x, y = np.zeros_like(A), np.zeros((6, 2), "float32")
    graph.set_input_zero_copy(x=x)
    graph.set_output_zero_copy(y=y)
    x[:] = abs(A)
    graph.run()
    assert_close([y], [abs(A).reshape(6, 2)])


def test_bound_tensors_are_kept_alive_until_replaced() -> None:
    graph, a, out = executor(samples.arithmetic()), A.copy(), A.copy()
    alive = [weakref.ref(a), weakref.ref(out)]
    graph.set_input_zero_copy(a=a)
    graph.set_output_zero_copy(sum=out)
    del a, out
    assert [ref() is None for ref in alive] == [False, False]
    graph.set_input(a=A)
    assert [ref() is None for ref in alive] == [True, False]


def test_an_output_can_feed_the_next_run_without_a_copy(target: str) -> None:
    a = np.ones((20_000, 4), "float32")
    graph = executor(samples.arithmetic(target))
    graph.run(a=a, b=2 * a)
    for _ in range(3):
        graph.set_input_zero_copy(a=graph.get_output("sum"))
        graph.run()
    assert_close(outputs(graph), [9 * a, 14 * a])


def test_zero_copy_output_of_a_size_that_depends_on_the_data() -> None:
    graph, room = executor(samples.nonzero()), np.full(3, -1, "int64")
    graph.set_output_zero_copy(where=room)
    graph.run(x=[0, 1, 0, 1])
    assert (room.tolist(), graph.get_output(0).shape) == ([1, 3, -1], (1, 2))
    with pytest.raises(tw.Error, match="32"):
        graph.run(x=[1, 1, 1, 1])


def read_only(array: np.ndarray) -> np.ndarray:
    return np.broadcast_to(array, array.shape)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda g: g.set_input_zero_copy(a=np.asfortranarray(A)), "must be contiguous"),
        (lambda g: g.set_input_zero_copy(a=samples.unaligned(A)), "aligned to its elements"),
        (lambda g: g.set_input_zero_copy(a=A.astype(">f4")), "native byte order"),
        (lambda g: g.set_input_zero_copy(a=A.tolist()), "cannot share the memory of input 'a'"),
        (lambda g: g.set_output_zero_copy(0, tw.empty((3, 4), "int32")), "must be float32"),
        (lambda g: g.set_output_zero_copy(0, tw.empty(12)), "rank 1, not 2"),
        (lambda g: g.set_output_zero_copy(0, read_only(A.copy())), "'sum' .* is read-only"),
        (lambda g: g.set_output_zero_copy(0, g.get_input(1)), "'sum' overlaps input 'b'"),
        (lambda g: g.set_output_zero_copy(0, tw.empty((2, 4))), r"will have the shape \[3, 4\]"),
    ],
)
def test_unfit_memory_is_refused(mistake, message: str) -> None:
    graph = executor(samples.arithmetic())
    graph.set_input(a=A, b=B)
    with pytest.raises(tw.Error, match=message):
        mistake(graph) or graph.run()


def test_overlaps_are_found_whatever_the_order_of_binding() -> None:
    graph, block = executor(samples.arithmetic()), normal(9, 4)
    graph.set_output_zero_copy(sum=block[3:6], product=block[5:8])
    graph.set_input_zero_copy(a=block[:3], b=block[:3])
    with pytest.raises(tw.Error, match="output 'product' overlaps output 'sum'"):
        graph.run()
    graph.set_output_zero_copy(product=block[6:])
    graph.run()
    assert_close([block[6:]], [block[:3] ** 2])
    graph.set_input_zero_copy(b=block[1:4])
    with pytest.raises(tw.Error, match="output 'sum' overlaps input 'b'"):
        graph.run()


@pytest.mark.slow
def test_zero_copy_on_pytorch_tensors() -> None:
    torch = require_module("torch")
    graph, a, out = executor(samples.arithmetic()), torch.zeros(3, 4), torch.zeros(3, 4)
    graph.set_input_zero_copy(a=a, b=a)
    graph.set_output_zero_copy(sum=out)
    a += 2
    graph.run()
    assert out.tolist() == [[4] * 4] * 3
