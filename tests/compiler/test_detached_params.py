"""Weights as arguments: `keep_params_as_input`, `detach_params` and `transform_params`."""

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference


def weights(seed):
    shapes = {"w": (24, 3, 3, 3), "scale": (24,), "shift": (24,), "mean": (24,), "fc": (10, 24)}
    values = {name: normal(*shape, seed=seed + n) for n, (name, shape) in enumerate(shapes.items())}
    return values | {"var": np.abs(normal(24, seed=seed)) + 1}


def network(values):
    nodes = [
        node("Conv", "x w", "c", pads=[1, 1, 1, 1]),
        node("BatchNormalization", "c scale shift mean var", "n"),
        node("Relu", "n", "r"),
        node("ReduceMean", "r axes", "p", keepdims=0),
        node("Gemm", "p fc", "y", transB=1),
    ]
    return make_model(nodes, {"x": ("batch", 3, 9, 9)}, values | {"axes": np.array([2, 3])})


def run(lib, function, *arrays):
    return [y.numpy() for y in tw.VirtualMachine(lib, tw.cpu())[function](*map(tw.tensor, arrays))]


@pytest.mark.parametrize("opt_level", [0, 3])
def test_weights_are_swapped_without_recompiling(opt_level):
    attached = tw.compile(network(weights(0)), opt_level=opt_level, keep_params_as_input=True)
    lib, params = tw.detach_params(attached)
    assert [x.name for x in lib.inputs] == ["x", *weights(0)]
    assert not lib.get_params()
    assert_close([p.numpy() for p in params["main"]], list(weights(0).values()), 0)

    x = normal(2, 3, 9, 9)
    for values in (weights(0), weights(10)):
        want = reference(network(values), {"x": x})
        assert_close(run(lib, "main", x, *values.values()), want)
        packed = run(lib, "transform_params", *values.values())
        assert_close(run(lib, "main", x, *packed), want)


def test_packing_is_left_to_transform_params(tmp_path):
    lib, params = tw.detach_params(tw.compile(network(weights(0)), keep_params_as_input=True))
    lib.export_library(tmp_path / "code.tar")
    lib = tw.load_module(tmp_path / "code.tar")
    program = lib.artifact.program
    packs = {
        function.name: sum(
            program.kernels[step.kernel].name.startswith("pack")
            for step in function.body
            if hasattr(step, "kernel")
        )
        for function in program.functions
    }
    assert packs == {"main": 2, "transform_params": 2, "main_packed": 0}
    x = normal(1, 3, 9, 9)
    packed = run(lib, "transform_params", *params["main"])
    assert_close(run(lib, "main_packed", x, *packed), reference(network(weights(0)), {"x": x}))


def test_an_ordinary_module_has_nothing_to_detach():
    with pytest.raises(tw.Error, match="keep_params_as_input"):
        tw.detach_params(tw.compile(network(weights(0))))


def test_packed_weights_that_look_like_the_models_own_are_told_apart():
    nodes = [node("Exp", "w", "e"), node("Mul", "x e", "y")]
    model = make_model(nodes, {"x": (40, 5)}, {"w": normal(5)})
    lib, params = tw.detach_params(tw.compile(model, keep_params_as_input=True))
    x = normal(40, 5)
    for given in (params["main"], run(lib, "transform_params", *params["main"])):
        assert_close(run(lib, "main", x, *given), reference(model, {"x": x}))
