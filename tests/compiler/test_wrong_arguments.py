"""Any value, as any argument of the public API, is either accepted or gets a `tw.Error`."""

from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.models import make_model, node, normal
from tilewright.runtime import registry

MODEL = make_model([node("Add", "x w", "y")], {"x": ("n", 20)}, {"w": normal(20)})
X = normal(2, 20)
VALUES = [None, -1, 0.5, float("nan"), "text", b"bytes", [None], {1: 2}, {"x": {}}, object(), X]


@pytest.fixture(scope="module")
def made():
    lib = tw.compile(MODEL)
    debug = tw.DebugGraphModule(lib["debug_create"]("default"))
    graph = tw.GraphModule(lib["default"]())
    graph.run(x=X)
    debug.run(x=X)
    return SimpleNamespace(lib=lib, graph=graph, debug=debug, vm=tw.VirtualMachine(lib))


CALLS = {
    "compile": lambda m: (tw.compile, MODEL, "llvm", {"x": (2, 20)}, 0, ""),
    "keep_params": lambda m: (lambda x: tw.compile(MODEL, keep_params_as_input=x), False),
    "pipeline": lambda m: (lambda x: tw.compile(MODEL, pipeline=x), None),
    "after_pass": lambda m: (lambda x: tw.compile(MODEL, after_pass=x), None),
    "build": lambda m: (tw.build, "", "llvm"),
    "load_module": lambda m: (tw.load_module, "absent.tar"),
    "detach_params": lambda m: (tw.detach_params, m.lib),
    "save_param_dict": lambda m: (tw.save_param_dict, {"x": X}),
    "load_param_dict": lambda m: (tw.load_param_dict, b""),
    "cpu": lambda m: (lambda index: tw.empty(1, device=tw.cpu(index)), 0),
    "cuda": lambda m: (lambda index: tw.cuda(index).exist, 0),
    "device": lambda m: (lambda *x: tw.device(*x).exist, "cuda", 0),
    "Device": lambda m: (lambda *x: tw.Device(*x).exist, "cuda", 0),
    "enabled": lambda m: (tw.enabled, "llvm"),
    "tensor": lambda m: (tw.tensor, X, "cpu"),
    "empty": lambda m: (tw.empty, (2,), "float32", "cpu"),
    "from_dlpack": lambda m: (tw.from_dlpack, X),
    "copyfrom": lambda m: (tw.tensor(X).copyfrom, X),
    "copyto": lambda m: (tw.tensor(X).copyto, tw.cpu()),
    "register_func": lambda m: (tw.register_func, "text", print, True),
    "get_global_func": lambda m: (tw.get_global_func, "text", True),
    "run": lambda m: (m.lib.run, {"x": X}),
    "run's input": lambda m: (lambda x: m.lib.run({"x": x}), X),
    "export_library": lambda m: (lambda x, cc: m.lib.export_library(x, cc=cc), "a.so", "absent"),
    "lib[]": lambda m: (m.lib.__getitem__, "main"),
    "in lib": lambda m: (m.lib.__contains__, "main"),
    "get_function": lambda m: (m.lib.get_function, "absent", True),
    "import_module": lambda m: (m.lib.remove_params().import_module, m.lib),
    "time_evaluator": lambda m: (lambda *x: m.lib.time_evaluator(*x)(X), "main", "cpu", 1, 1, 0),
    "time_kernels": lambda m: (m.lib["time_kernels"], {"x": X}, 0),
    "time_runs": lambda m: (m.lib["time_runs"], {"x": X}, 0),
    "default": lambda m: (m.lib["default"], tw.cpu()),
    "debug_create": lambda m: (m.lib["debug_create"], "default", tw.cpu()),
    "VirtualMachine": lambda m: (tw.VirtualMachine, m.lib, tw.cpu()),
    "stepping": lambda m: (lambda x: tw.VirtualMachine(m.lib, stepping=x)["main"](X), False),
    "vm[]": lambda m: (m.vm["main"], X),
    "GraphModule": lambda m: (tw.GraphModule, m.graph.module),
    "create": lambda m: (tw.GraphModule.create, m.lib.get_graph_json(), m.lib, tw.cpu()),
    "get_output": lambda m: (m.graph.get_output, 0, np.empty_like(X)),
    "get_input": lambda m: (m.graph.get_input, 0),
    "get_input_index": lambda m: (m.graph.get_input_index, "x"),
    "get_output_index": lambda m: (m.graph.get_output_index, "y"),
    "set_input": lambda m: (m.graph.set_input, "x", X),
    "raw set_input": lambda m: (m.graph["set_input"], "x", X),
    "set_input_zero_copy": lambda m: (m.graph.set_input_zero_copy, "x", X.copy()),
    "set_output_zero_copy": lambda m: (m.debug.set_output_zero_copy, "y", X.copy()),
    "load_params": lambda m: (m.graph.load_params, {"x": X}),
    "benchmark": lambda m: (lambda *x: m.graph.benchmark(x[0], repeat=x[1]), tw.cpu(), 1),
    "profile": lambda m: (m.debug.profile, 1),
    "cache load": lambda m: (tw.tensor_cache.load, "absent", 2, 0),
    "cache get": lambda m: (tw.tensor_cache.get, "text"),
    "cache update": lambda m: (tw.tensor_cache.update, "text", X, True),
    "cache remove": lambda m: (tw.tensor_cache.remove, "text"),
    "from_cache": lambda m: (tw.tensor_cache.param_array_from_cache, "text", 0),
    "by_name": lambda m: (tw.tensor_cache.param_array_from_cache_by_name, []),
}


@pytest.mark.parametrize("name", CALLS)
def test_no_other_exception_escapes(made, name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(registry, "_functions", {})
    function, *arguments = CALLS[name](made)
    escaped = []
    for position in range(len(arguments)):
        for value in VALUES:
            try:
                function(*arguments[:position], value, *arguments[position + 1 :])
            except tw.Error:
                pass
            except Exception as error:
                escaped.append(f"argument {position}, a {type(value).__name__}: {error!r}")
    tw.tensor_cache.clear()
    assert not escaped, "\n".join(escaped)
