import json
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime import samples
from tests.runtime.native.probes import in_forked_child, in_fresh_process, thread_ids

A, B = normal(3, 4, seed=1), normal(3, 4, seed=2)


@pytest.mark.parametrize("jit", ["orcjit", "mcjit"])
def test_both_jits_run_a_network(jit: str) -> None:
    model, feed = samples.network_model(), {"image": normal(*samples.IMAGE)}
    lib = tw.compile(model, target=f"llvm -jit={jit}")
    assert_close(lib.run(feed), reference(model, feed))
    assert "define" in lib.get_source()


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"a": A}, "missing input 'b'; pass exactly 'a', 'b'"),
        ({"a": A, "c": B}, "missing input 'b' and unknown input 'c'"),
        ({"a": A, "b": B, "c": B}, "^unknown input 'c'"),
        ([A, B], "must be a dictionary, not a list"),
        ({"a": A, "b": B.astype("float64")}, "'b' must be float32, but is float64; convert it"),
        ({"a": A, "b": None}, "'b' must be float32, but is object"),
        ({"a": A[0], "b": B}, r"'a' of shape \[4\] has rank 1, not 2; .* float32\[n, 4\]"),
        ({"a": A, "b": B[:, :3]}, "'b' .* has size 3 on axis 1, not 4"),
        ({"a": A, "b": B[:2]}, "3 in input 'a' .* 2 in input 'b' .* None .* input_shapes"),
    ],
)
def test_bad_inputs_are_errors_and_do_no_harm(inputs, message: str, target: str) -> None:
    lib = samples.arithmetic(target)
    lib.run({"a": A, "b": B})
    with pytest.raises(tw.Error, match=message):
        lib.run(inputs)
    assert_close(lib.run({"b": B, "a": A}), [A + B, A * B])


@pytest.mark.parametrize(
    "disguise",
    [
        np.asfortranarray,
        samples.unaligned,
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: a.astype(">f4"),
        lambda a: np.frombuffer(a.tobytes(), a.dtype).reshape(a.shape),
        np.ndarray.tolist,
        tw.tensor,
    ],
)
def test_inputs_may_have_any_layout(disguise, target: str) -> None:
    assert_close(samples.arithmetic(target).run({"a": disguise(A), "b": B}), [A + B, A * B])


@pytest.mark.parametrize("rows", [0, 1, 20_000])
def test_later_runs_leave_results_alone(rows: int, target: str) -> None:
    lib, a = samples.arithmetic(target), normal(rows, 4)
    kept = [lib.run({"a": a, "b": a + step})[0][::2] for step in range(4)]
    assert_close(kept, [(a + (a + step))[::2] for step in range(4)])


def test_outputs_whose_shape_depends_on_the_data() -> None:
    values = [np.array(x, "float32") for x in ([0, 2, 3], [1, 0, 0], [0, 0, 0], [5] * 40_000)]
    results = [samples.nonzero().run({"x": x}) for x in values]
    for x, result in zip(values, results):
        assert_close(result, [np.array(np.nonzero(x)), -x])


def test_a_failed_run_names_the_node_and_does_no_harm() -> None:
    with pytest.raises(tw.Error, match="Gather_rows"):
        samples.lookup().run({"ids": [0, 5]})
    assert samples.lookup().run({"ids": [4]})[0].tolist() == [[0, 0, 0, 0, 1]]


def test_an_output_too_large_for_memory_is_an_error() -> None:
    lib = tw.compile(make_model([node("Add", "a b", "table")], {"a": ("n", 1), "b": (1, "m")}))
    column = np.zeros((1 << 21, 1), "float32")
    with pytest.raises(tw.Error, match=str(4 << 42)):
        lib.run({"a": column, "b": column.T})
    assert lib.run({"a": [[1]], "b": [[2, 3]]})[0].tolist() == [[3, 4]]


def test_an_input_too_large_to_copy_is_an_error() -> None:
    lib, huge = samples.arithmetic(), np.broadcast_to(np.float32(1), (1 << 56, 4))
    for copy in (
        lambda: lib.run({"a": huge, "b": huge}),
        lambda: samples.executor(lib).set_input(a=huge),
        lambda: tw.tensor(huge),
    ):
        with pytest.raises(tw.Error, match=rf"no memory for a copy of float32\[{1 << 56}, 4\]"):
            copy()


def test_threads_run_one_module_at_once() -> None:
    lib = samples.network()
    feeds = [{"image": normal(*samples.IMAGE, seed=seed)} for seed in range(4)]
    wanted = [lib.run(feed) for feed in feeds]

    def run_often(index: int) -> None:
        for _ in range(200):
            assert_close(lib.run(feeds[index]), wanted[index], 1e-6)

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(run_often, range(4)))


def modules_are_dropped_and_then_it_forks() -> None:
    x, w = normal(256, 256), normal(256, 256, seed=1)
    artifact = tw.compile(make_model([node("MatMul", "x w", "y")], {"x": x}, {"w": w})).artifact
    wanted = tw.Module.from_artifact(artifact).run({"x": x})[0]
    threads = thread_ids()
    for _ in range(200):
        lib = tw.Module.from_artifact(artifact)
        lib.run({"x": x})
    assert thread_ids() == threads
    in_forked_child(lambda: np.array_equal(lib.run({"x": x})[0], wanted))


def test_modules_are_dropped_and_then_it_forks() -> None:
    in_fresh_process(modules_are_dropped_and_then_it_forks)


def it_forks_while_another_thread_is_in_llvm() -> None:
    from llvmlite.binding import ffi

    lib = tw.Module.from_artifact(samples.arithmetic().artifact)
    inside, forked = threading.Event(), threading.Event()

    def stay_in_llvm() -> None:
        with ffi.lib._lock:
            inside.set()
            forked.wait(0.2)

    def first_run() -> bool:
        signal.alarm(120)
        return np.array_equal(lib.run({"a": A, "b": B})[0], A + B)

    threading.Thread(target=stay_in_llvm).start()
    inside.wait()
    in_forked_child(first_run)
    forked.set()


def test_it_forks_while_another_thread_is_in_llvm() -> None:
    in_fresh_process(it_forks_while_another_thread_is_in_llvm)


def test_pickling_points_to_export() -> None:
    with pytest.raises(tw.Error, match="export_library"):
        pickle.dumps(samples.arithmetic())


def test_dropping_a_module_frees_its_code_with_no_collector() -> None:
    lib = tw.Module.from_artifact(samples.arithmetic().artifact)
    lib.run({"a": A, "b": B})
    graph, main = samples.executor(lib), lib["main"]
    code = weakref.ref(lib.code)
    del lib, graph
    assert_close([main(A, B)[0].numpy()], [A + B])
    del main
    assert code() is None


@pytest.mark.parametrize(
    ("change", "message"),
    [({"triple": "riscv64-linux-gnu"}, "for riscv64"), ({"features": ("avx9",)}, "lacks: avx9")],
)
def test_code_for_another_machine_fails_only_when_run(change, message: str) -> None:
    artifact = samples.arithmetic().artifact
    lib = tw.Module.from_artifact(replace(artifact, machine=replace(artifact.machine, **change)))
    assert lib.get_source() == artifact.source
    with pytest.raises(tw.Error, match=message):
        lib.run({"a": A, "b": B})


def test_importing_the_package_loads_no_compiler() -> None:
    code = "import sys, tilewright; print({'llvmlite', 'onnx', 'xdsl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_every_public_name_exists() -> None:
    assert [name for name in tw.__all__ if not hasattr(tw, name)] == []


def test_graph_json_says_what_was_fused() -> None:
    nodes = [node("Softmax", "x", "p"), node("Add", "p bias", "y")]
    lib = tw.compile(make_model(nodes, {"x": ("n", 8)}, {"bias": normal(8)}))
    graph = json.loads(lib["get_graph_json"]())
    assert [kernel["name"] for kernel in graph["nodes"]] == ["fused_softmax_add"]
    assert graph["inputs"] == [{"name": "x", "dtype": "float32", "shape": ["n", 8]}]
    assert [weight["name"] for weight in graph["weights"]] == list(lib.get_params())


def test_unoptimized_params_are_the_models_own() -> None:
    params = samples.network(opt_level=0)["get_graph_params"]()
    for name, value in samples.network_weights().items():
        np.testing.assert_array_equal(params[name].numpy(), value)
    with pytest.raises(tw.Error, match="read-only"):
        params["bias"].copyfrom(normal(10))


def test_functions_are_found_through_imports() -> None:
    outer, middle = (tw.Module.from_artifact(samples.lookup().artifact) for _ in range(2))
    middle.import_module(samples.arithmetic()["default"](tw.cpu()))
    outer.import_module(middle)
    assert outer.get_function("get_num_outputs", query_imports=True)() == 2
    with pytest.raises(tw.Error, match="in an imported module; use get_function"):
        outer["get_num_outputs"]
    with pytest.raises(tw.Error, match=r"no function 'mian'; use one of .*main"):
        outer.get_function("mian", query_imports=True)
    with pytest.raises(tw.Error, match="cycle"):
        middle.import_module(outer)
