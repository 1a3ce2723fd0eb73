import gc
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime.deployed import classifier, cpu_only, dynamic
from tilewright.runtime.files import archive

MODEL, FEEDS = dynamic()

FRESH_PROCESS = """
import sys, numpy, tilewright as tw
numpy.save(sys.argv[2], tw.load_module(sys.argv[1]).run({"x": numpy.load(sys.argv[2])})[0])
print(*sorted({"llvmlite", "onnx", "xdsl"} & sys.modules.keys()))
"""


def assert_runs(module, model=MODEL, feeds=FEEDS):
    for feed in feeds:
        assert_close(module.run(feed), reference(model, feed))


def test_dynamic_model(exported):
    loaded = tw.load_module(exported)
    assert_runs(loaded)
    with pytest.raises(tw.Error, match="'x'"):
        loaded.run({"x": normal(2, 7)})


def test_classifier_keeps_its_whole_interface(target, suffix, tmp_path):
    model, [feed] = classifier()
    lib = tw.compile(model, target)
    lib.export_library(tmp_path / f"m{suffix}")
    loaded = tw.load_module(str(tmp_path / f"m{suffix}"))
    assert loaded.get_graph_json() == lib.get_graph_json()
    assert loaded.get_source() == lib.get_source()
    assert tw.save_param_dict(loaded.get_params()) == tw.save_param_dict(lib.get_params())

    executors = [
        tw.GraphModule(loaded["default"](tw.device(target))),
        tw.DebugGraphModule(loaded["debug_create"]("default", tw.device(target))),
    ]
    del loaded
    gc.collect()
    for executor in executors:
        executor.run(**feed)
        assert_close([executor.get_output(0).numpy()], reference(model, feed))


def test_a_fresh_process_needs_no_compiler(target, exported, tmp_path):
    data = tmp_path / "data.npy"
    np.save(data, FEEDS[0]["x"])
    path = {"PATH": ""} if target == "llvm" else {}  # The simulated GPU needs g++.
    imported = subprocess.check_output(
        [sys.executable, "-c", FRESH_PROCESS, exported, data], env={**os.environ, **path}
    )
    assert imported.split() == ([b"llvmlite"] if exported.suffix == ".tar" else [])
    assert_close([np.load(data)], reference(MODEL, FEEDS[0]))


WITHOUT_LLVM = """
import sys
sys.modules["llvmlite"] = None
import numpy, tilewright as tw
lib, params = tw.detach_params(tw.load_module("m.so"))
numpy.save("y.npy", lib["main"](numpy.ones(20, "float32"), *params["main"])[0])
try:
    tw.load_module("m.tar")
except tw.Error as error:
    print(error)
"""


def test_only_an_archive_needs_llvm(tmp_path):
    require_tool("cc")
    model = make_model([node("Add", "x w", "y")], {"x": (20,)}, {"w": normal(20)})
    lib = tw.compile(model, keep_params_as_input=True)
    for name in ("m.so", "m.tar"):
        lib.export_library(tmp_path / name)
    said = subprocess.check_output([sys.executable, "-c", WITHOUT_LLVM], cwd=tmp_path, text=True)
    assert re.search(r"m\.tar: .* needs llvmlite.* export a \.so", said)
    np.testing.assert_array_equal(np.load(tmp_path / "y.npy"), 1 + normal(20))


def test_exporting_again_gives_the_new_model(exported, tmp_path):
    path = tmp_path / exported.name
    path.write_bytes(exported.read_bytes())
    old = tw.load_module(path)
    assert_runs(old)
    other = make_model([node("Neg", "x", "y")], {"x": ("n", 6)})
    tw.compile(other).export_library(path)
    assert_runs(tw.load_module(path), other)
    path.write_bytes(b"")  # In place, as cp would.
    assert_runs(old)


def test_a_loaded_module_exports_the_same_bytes(lib, exported, tmp_path):
    lib.export_library(tmp_path / "direct.tar")
    tw.load_module(exported).export_library(tmp_path / "again.tar")
    assert (tmp_path / "again.tar").read_bytes() == (tmp_path / "direct.tar").read_bytes()


@cpu_only
def test_dropped_modules_leave_nothing_open(exported):
    def resources():
        gc.collect()
        maps = Path("/proc/self/maps").read_text()
        return len(os.listdir("/proc/self/fd")), maps.count("memfd:tilewright")

    assert_runs(tw.load_module(exported))  # The first may be kept for its pool.
    before = resources()
    for _ in range(5):
        tw.load_module(exported).run(FEEDS[0])
    assert all(now <= then for now, then in zip(resources(), before))


def test_code_and_weights_apart(lib, suffix, tmp_path):
    saved = tw.save_param_dict(lib.get_params())
    lib["remove_params"]().export_library(tmp_path / f"code{suffix}")
    code = tw.load_module(tmp_path / f"code{suffix}")
    assert code.get_params() == {}
    executor = tw.GraphModule(code["default"](lib.device))
    with pytest.raises(tw.Error, match=f"missing: '{re.escape(next(iter(lib.get_params())))}'"):
        executor.run(**FEEDS[0])
    executor.load_params(saved)
    executor.run(**FEEDS[0])
    assert_close([executor.get_output(0).numpy()], reference(MODEL, FEEDS[0]))


@cpu_only
def test_a_library_needs_only_the_c_library(lib, tmp_path):
    lib.export_library(tmp_path / "m.so.1")
    dynamic_section = subprocess.check_output([require_tool("readelf"), "-d", tmp_path / "m.so.1"])
    needed = set(re.findall(rb"NEEDED.*\[(lib\w+|ld-linux)", dynamic_section))
    assert {b"libc"} <= needed <= {b"libc", b"libm", b"libpthread", b"libdl", b"ld-linux"}


def test_only_a_library_needs_a_c_compiler(lib, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    lib.export_library(tmp_path / "m.tar")
    with pytest.raises(tw.Error, match=r"m\.so: a \.so needs a C compiler.*export a \.tar"):
        lib.export_library(tmp_path / "m.so")


def test_a_failed_export_leaves_the_old_file(lib, suffix, tmp_path, monkeypatch):
    def fill_the_disk(file, artifact):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    path = tmp_path / f"m{suffix}"
    path.write_bytes(b"old")
    monkeypatch.setattr(archive, "write", fill_the_disk)
    with pytest.raises(tw.Error, match="No space left"):
        lib.export_library(path)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_bad_requests(lib, tmp_path):
    with pytest.raises(tw.Error, match=r"must end in \.so or \.tar"):
        lib.export_library(tmp_path / "m.dll")
    with pytest.raises(tw.Error, match=r"absent/m\.tar: No such file"):
        lib.export_library(tmp_path / "absent" / "m.tar")
    with pytest.raises(tw.Error, match=r"could not link it[\s\S]*no-such-flag"):
        lib.export_library(tmp_path / "m.so", cc=f"{require_tool('cc')} --no-such-flag")
    for command in (" ", 'cc "-O1'):
        with pytest.raises(tw.Error, match="blank or has an open quote"):
            lib.export_library(tmp_path / "m.so", cc=command)
    importer = lib.remove_params()
    importer.import_module(lib)
    with pytest.raises(tw.Error, match="imports others"):
        importer.export_library(tmp_path / "m.tar")


@pytest.mark.slow
@cpu_only
def test_weights_beyond_two_gigabytes(lib, suffix, tmp_path):
    """The first weight is padded, which pushes the others past what 31 bits can reach."""
    first, *others = lib.artifact.weights
    assert others
    padded = np.zeros(2**31 // first.itemsize + 4096, first.dtype)
    padded[: first.size] = first.reshape(-1)
    program = lib.artifact.program
    infos = (replace(program.weights[0], shape=padded.shape), *program.weights[1:])
    large = replace(
        lib.artifact, program=replace(program, weights=infos), weights=(padded, *others)
    )
    path = tmp_path / f"large{suffix}"
    try:
        tw.Module(large, lib.code).export_library(path)
        assert_runs(tw.load_module(path))
    finally:
        path.unlink(missing_ok=True)
