"""Replacing weights gives the answer of the model that has the new ones, or is refused."""

from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

import tilewright as tw
from tests.conftest import require_module, require_tool
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime.deployed import runs_released_files

IDS = {"ids": np.array([3, 0, 39, 7])}
X = {"x": normal(8, 24)}
REFUSED = "is not laid out for this code"


def tied(seed=0, *, scaled=False):
    """An embedding that is also the last layer. Scaled, its packed copy is named after `gain`."""
    nodes = [
        node("Gather", "E ids", "h"),
        node("Mul", "gain E", "F") if scaled else node("Identity", "E", "F"),
        node("Transpose", "F", "T"),
        node("MatMul", "h T", "p"),
        node("Add", "p b", "y"),
    ]
    weights = {"E": normal(40, 24, seed=seed), "gain": normal(24), "b": normal(40, seed=seed)}
    return make_model(nodes, IDS, weights)


def executor(lib):
    return tw.GraphModule(lib["default"](lib.device))


def assert_computes(graph, model, feed):
    graph.run(**feed)
    assert_close([graph.get_output(0).numpy()], reference(model, feed))


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_tied_weight_is_replaced_with_its_copies_or_refused(scaled, target):
    lib, new = tw.compile(tied(scaled=scaled), target), {"E": normal(40, 24, seed=1)}
    graph = executor(lib)
    for params in (new, lib.get_params() | new, tw.save_param_dict(new)):
        with pytest.raises(tw.Error, match=f"'E' {REFUSED}.*keep_params_as_input"):
            graph.load_params(params)
    with pytest.raises(tw.Error, match=REFUSED):
        graph.set_input("E", new["E"])
    assert_computes(graph, tied(scaled=scaled), IDS)
    for name, value in tw.compile(tied(1, scaled=scaled), target).get_params().items():
        graph.set_input(name, value)
    assert_computes(graph, tied(1, scaled=scaled), IDS)


@pytest.mark.parametrize("scaled", [False, True])
@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_run_is_refused_while_a_tied_weight_is_half_replaced(scaled, target):
    graph = executor(tw.compile(tied(scaled=scaled), target))
    graph.run(**IDS)
    params = tw.compile(tied(1, scaled=scaled), target).get_params()
    (own,) = (key for key in params if key.startswith("E@"))
    graph.set_input(own, params.pop(own))
    with pytest.raises(tw.Error, match=f"'{own}' cannot change without"):
        graph.run()
    graph.load_params(params)
    assert_computes(graph, tied(1, scaled=scaled), IDS)


@runs_released_files
@pytest.mark.parametrize("remote", [False, True])
def test_a_tied_weight_in_a_released_library(remote):
    """Release 0.1.0 wrote these files, from `tied(0)` and `tied(1)`. Never regenerate them."""
    folder = Path(__file__).parents[1] / "runtime/files/released"
    first, second = ((folder / f"v1-tied-{n}.safetensors").read_bytes() for n in (0, 1))
    new = {"E": normal(40, 24, seed=1)}
    with ExitStack() as stack:
        if remote:
            require_module("grpc")
            session = stack.enter_context(tw.rpc.LocalSession())
            session.upload(folder / "v1-tied.tar")
            lib = session.load_module("v1-tied.tar")
        else:
            lib = tw.load_module(folder / "v1-tied.tar")
        whole, code = executor(lib), executor(lib.remove_params())
        code.load_params(first)
        for graph in (whole, code):
            for params in (new, tw.load_param_dict(first) | new):
                with pytest.raises(tw.Error, match=r"'E' cannot change without 'E\."):
                    graph.load_params(params)
            assert_computes(graph, tied(0), IDS)
            for seed, saved in ((1, second), (0, first)):
                graph.load_params(saved)
                assert_computes(graph, tied(seed), IDS)


def test_a_tied_weight_is_replaced_by_name_where_it_is_not_compiled_in():
    new = {"E": normal(40, 24, seed=1), "b": normal(40, seed=1)}
    graph = executor(tw.compile(tied(), opt_level=0))
    graph.load_params(new)
    assert_computes(graph, tied(1), IDS)

    lib, _ = tw.detach_params(tw.compile(tied(), keep_params_as_input=True))
    vm, ids = tw.VirtualMachine(lib), tw.tensor(IDS["ids"])
    params = [tw.tensor(x) for x in (new["E"], normal(24), new["b"])]
    for given in (params, vm["transform_params"](*params)):
        assert_close([y.numpy() for y in vm["main"](ids, *given)], reference(tied(1), IDS))


def test_an_ordinary_bias_is_still_replaced_by_name():
    def model(seed):
        nodes = [node("MatMul", "x w", "p"), node("Add", "p b", "y")]
        return make_model(nodes, X, {"w": normal(24, 32), "b": normal(32, seed=seed)})

    graph = executor(tw.compile(model(0)))
    graph.set_input("b", normal(32, seed=1))
    assert_computes(graph, model(1), X)


@pytest.mark.parametrize(
    ("nodes", "old", "new", "opt_level"),
    [
        pytest.param(
            [node("Add", "x w", "a"), node("Max", "a w", "y")],
            np.zeros(24, np.float32),
            normal(24),
            3,
            id="one use was dropped for being zeros",
        ),
        pytest.param(
            [node("Gather", "w one", "s"), node("Mul", "x s", "a"), node("Max", "a w", "y")],
            normal(24),
            normal(24, seed=1),
            3,
            id="one element is in the code",
        ),
        pytest.param(
            [node("Gather", "x w", "y")],
            np.array([1, 2]),
            np.array([1, 99]),
            0,
            id="indices were checked when compiling",
        ),
    ],
)
def test_a_weight_that_the_code_depends_on_is_refused(nodes, old, new, opt_level):
    model = make_model(nodes, X, {"w": old, "one": np.array(1)})
    graph = executor(tw.compile(model, opt_level=opt_level))
    with pytest.raises(tw.Error, match=REFUSED):
        graph.set_input("w", new)
    assert_computes(graph, model, X)


def with_scalar(layer, kind, seed, value):
    scalar = np.float32(value)
    weights = {"w": normal(*((24, 32) if layer == "MatMul" else (24,)), seed=seed)}
    nodes = [node(layer, "x w", "p"), node("Abs", "p", "t")]
    if kind == "attribute":
        return make_model([nodes[0], node("LeakyRelu", "p", "y", alpha=value)], X, weights)
    if kind == "node":
        nodes.append(node("Constant", "", "s", value=numpy_helper.from_array(np.array(scalar))))
    else:
        weights["s"] = scalar
    return make_model([*nodes, node("Mul", "t s", "y")], X, weights)


@pytest.mark.parametrize(
    ("layer", "kind", "opt_level"),
    [
        ("MatMul", "node", 3),
        ("MatMul", "node", 0),
        ("MatMul", "attribute", 3),
        ("Add", "initializer", 3),
        ("Add", "node", 3),
        ("Add", "attribute", 0),
    ],
)
def test_the_parameters_of_a_model_with_other_scalars_are_refused(layer, kind, opt_level):
    def saved(seed, value):
        lib = tw.compile(with_scalar(layer, kind, seed, value), opt_level=opt_level)
        return tw.save_param_dict(lib.get_params())

    model = with_scalar(layer, kind, 0, 2.0)
    graph = executor(tw.compile(model, opt_level=opt_level))
    for value in (3.0, 1.0):  # A product with 1 leaves no scalar behind.
        with pytest.raises(tw.Error, match=REFUSED):
            graph.load_params(saved(1, value))
    assert_computes(graph, model, X)
    graph.load_params(saved(1, 2.0))
    assert_computes(graph, with_scalar(layer, kind, 1, 2.0), X)


def test_the_parameters_of_a_model_whose_zeros_were_dropped_are_refused():
    def lib(bias):
        nodes = [node("Max", "x w", "m"), node("Add", "m b", "y")]
        return tw.compile(make_model(nodes, X, {"w": normal(24), "b": bias}))

    with pytest.raises(tw.Error, match=REFUSED):
        executor(lib(normal(24))).load_params(lib(np.zeros(24, np.float32)).get_params())


@pytest.mark.parametrize("target", ["llvm", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("suffix", [".so", ".tar"])
def test_the_mark_of_the_code_is_stored_and_is_never_needed(tmp_path, suffix, target):
    if suffix == ".so":
        require_tool("cc")
    lib = tw.compile(with_scalar("Add", "node", 0, 2.0), target)
    assert [key.partition("@")[0] for key in lib.get_params()] == ["w", "tilewright.code"]
    lib.export_library(tmp_path / f"whole{suffix}")
    assert (
        tw.load_module(tmp_path / f"whole{suffix}").get_params().keys() == lib.get_params().keys()
    )
    lib.remove_params().export_library(tmp_path / f"code{suffix}")
    graph = executor(tw.load_module(tmp_path / f"code{suffix}"))
    graph.set_input("w", normal(24, seed=1))
    assert_computes(graph, with_scalar("Add", "node", 1, 2.0), X)


def test_a_read_only_view_is_copied_since_its_owner_can_change_it():
    owner = np.asarray(tw.tensor(normal(24, seed=1)))
    view = owner.view()
    view.flags.writeable = False
    graph = executor(tw.compile(with_scalar("Add", "node", 0, 2.0)))
    graph.set_input("w", view)
    owner[:] = 0
    assert_computes(graph, with_scalar("Add", "node", 1, 2.0), X)


def test_the_weights_of_get_params_are_shared():
    lib = tw.compile(tied())
    graph = executor(lib.remove_params())
    graph.load_params(params := lib.get_params())
    assert all(np.shares_memory(graph.get_input(key), params[key]) for key in params)


def test_a_model_whose_only_weight_is_a_scalar_refuses_another():
    first, second = (
        tw.compile(make_model([node("Mul", "x w", "y")], {"x": (4,)}, {"w": np.float32([w])}))
        for w in (2, 3)
    )
    with pytest.raises(tw.Error, match=r"tilewright\.code"):
        tw.GraphModule(first["default"](tw.cpu())).load_params(
            tw.save_param_dict(second.get_params())
        )
