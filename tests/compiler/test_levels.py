"""One library for several CPU levels, from Python. `test_linked.py` runs such libraries from C."""

import json
import platform
import re
import tarfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from copy import copy

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.test_detached_params import network, run, weights
from tests.compiler.test_replacing_weights import assert_computes, executor
from tests.conftest import require_module, require_tool
from tests.frontend.operators.microsoft.graphs import Microsoft
from tests.frontend.operators.microsoft.test_low_bit import n_bits
from tests.models import assert_close, make_model, node, normal, reference
from tests.runtime.deployed import X86_LEVELS, dynamic, integer_product, runs_released_files
from tests.runtime.files.test_load import RELEASED
from tilewright.compiler import driver, pipeline, tuning_log
from tilewright.runtime.host import features
from tilewright.runtime.host.cpus import CPUS
from tilewright.target import parse_target

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the levels are x86-64's")

V2, V3, V4 = (f"llvm -mcpu=x86-64-v{n}" for n in (2, 3, 4))
TWO_LEVELS = "llvm -mcpu=x86-64-v2,x86-64-v3"
IMAGE = {"x": normal(1, 32, 14, 14)}


def layers(seed=0):
    """Only some levels take Winograd's algorithm, and the dense weight is exact in bfloat16."""
    nodes = [
        node("Conv", "x filters bias", "c", pads=[1] * 4),
        node("Flatten", "c", "f"),
        node("MatMul", "f w", "y"),
    ]
    w = normal(32 * 14 * 14, 48, seed=seed).view(np.uint32) & 0xFFFF0000
    filters, bias = normal(32, 32, 3, 3, seed=seed), normal(32, seed=seed)
    return make_model(nodes, IMAGE, {"filters": filters, "bias": bias, "w": w.view(np.float32)})


@pytest.fixture(scope="module")
def lib():
    return tw.compile(layers(), X86_LEVELS)


@pytest.fixture(scope="module")
def files(lib, tmp_path_factory):
    require_tool("cc")
    folder = tmp_path_factory.mktemp("levels")
    for name in ("m.so", "m.tar"):
        lib.export_library(folder / name)
    return folder


@pytest.fixture
def pretend(monkeypatch):
    """Makes the loader see a CPU's features. Returns whether this CPU really has them."""
    real = features._flags()

    def pretend(cpu):
        flags = frozenset(features._LINUX_NAMES[name] for name in CPUS["x86_64"][cpu])
        monkeypatch.setattr(features, "_flags", lambda: flags)
        return flags <= real

    return pretend


def stored_bytes(lib):
    return sum(x.numpy().nbytes for x in lib.get_params().values())


@pytest.mark.parametrize("name", ["m.so", "m.tar"])
@pytest.mark.parametrize(
    ("cpu", "target"), [("sandybridge", V2), ("znver3", V3), ("x86-64-v4", V4)]
)
def test_the_best_level_runs(files, pretend, name, cpu, target):
    if not pretend(cpu):
        pytest.skip(f"this CPU is older than {cpu}")
    loaded = tw.load_module(files / name)
    assert loaded.target == target
    assert_close(loaded.run(IMAGE), reference(layers(), IMAGE))


@pytest.mark.parametrize("name", ["m.so", "m.tar"])
def test_a_cpu_below_every_level_is_refused(files, pretend, name):
    pretend("x86-64")
    with pytest.raises(tw.Error, match=f"'{V2}'.*lacks: sse3"):
        tw.load_module(files / name)


@pytest.mark.slow
def test_each_level_is_the_single_build_and_the_weights_are_stored_once(lib):
    levels = lib.artifact.levels.each
    assert [x.artifact.machine.target for x in levels] == [V4, V3, V2]
    assert len({x.artifact.program.weights for x in levels}) == 3
    for level in levels:
        single = tw.compile(layers(), level.artifact.machine.target)
        assert re.sub(r"tw_level\d_", "tw_", level.artifact.source) == single.get_source()
        assert stored_bytes(lib) <= 1.01 * stored_bytes(single)
    names = ("".join(kernel.name for kernel in x.artifact.program.kernels) for x in levels)
    assert {"winograd" in x for x in names} == {True, False}


def test_low_bit_weights(pretend):
    g = Microsoft(x=("n", 64))
    n_bits(g, "x", 64, 40, 32, 4)
    pretend("nehalem")
    lib = tw.compile(model := g.model(), TWO_LEVELS)
    assert "matmul_4bit" in lib.get_graph_json()
    assert stored_bytes(lib) < 64 * 40
    assert_close(lib.run(feed := g.feed(n=2)), reference(model, feed))


@pytest.mark.slow
def test_dot_products_are_used_where_they_exist(pretend):
    model, [feed] = integer_product()
    target = "llvm -mcpu=x86-64-v3,x86-64-v4"
    for cpu, wanted in {
        "znver3": V3,
        "alderlake": f"{V3} -mattr=+avxvnni",
        "skylake-avx512": V4,
        "icelake-server": f"{V4} -mattr=+avx512vnni",
    }.items():
        runs = pretend(cpu)
        lib = tw.compile(model, target)  # From the second time on, the cache has it.
        assert lib.target == wanted
        assert ("vpdpbusd" in lib.get_source()) == ("vnni" in wanted)
        if runs:
            assert_close(lib.run(feed), reference(model, feed))


def test_the_cache_keeps_every_level(tmp_path, monkeypatch):
    model, feeds = dynamic()
    tw.compile(model, TWO_LEVELS).export_library(tmp_path / "fresh.tar")
    monkeypatch.setattr(pipeline, "compile_model", None)
    (again := tw.compile(model, TWO_LEVELS)).export_library(tmp_path / "cached.tar")
    assert (tmp_path / "cached.tar").read_bytes() == (tmp_path / "fresh.tar").read_bytes()
    with ThreadPoolExecutor(4) as pool:  # The first runs pack the weights.
        for feed, got in zip(feeds, pool.map(again.run, feeds)):
            assert_close(got, reference(model, feed))


def test_a_loaded_library_outlives_its_file(files, tmp_path):
    (path := tmp_path / "m.so").write_bytes((files / "m.so").read_bytes())
    loaded = tw.load_module(path)
    path.unlink()
    loaded.export_library(tmp_path / "again.tar")
    assert (tmp_path / "again.tar").read_bytes() == (files / "m.tar").read_bytes()


def test_a_file_that_is_written_over_still_runs(files, tmp_path):
    (path := tmp_path / "m.tar").write_bytes((files / "m.tar").read_bytes())
    loaded = tw.load_module(path)
    path.write_bytes(bytes(path.stat().st_size))
    assert_computes(executor(loaded), layers(), IMAGE)
    with pytest.raises(tw.Error, match="cannot read the library's weights: it was altered"):
        loaded.get_params()


def test_saved_weights_suit_every_level(lib, tmp_path, pretend):
    saved = tw.save_param_dict(lib.get_params())
    lib.remove_params().export_library(tmp_path / "code.tar")
    pretend("nehalem")
    graph = executor(tw.load_module(tmp_path / "code.tar"))
    with pytest.raises(tw.Error, match="weights are missing"):
        graph.run(**IMAGE)
    graph.load_params(saved)
    assert_computes(graph, layers(), IMAGE)


def test_replacing_weights():
    (first, [feed, *_]), (second, _) = dynamic(0), dynamic(1)
    lib, other = (tw.compile(model, TWO_LEVELS) for model in (first, second))
    graph = executor(lib)
    assert_computes(graph, first, feed)
    for name, value in other.get_params().items():
        graph.set_input(name, value)
    assert_computes(graph, second, feed)
    assert_close(lib.run(feed), reference(first, feed))
    for foreign in (tw.compile(first, V3).get_params(), {"w": normal(6, 5)}):
        with pytest.raises(tw.Error, match="not laid out for this code"):
            graph.load_params(foreign)
    assert_computes(graph, second, feed)


@pytest.mark.slow
def test_detached_weights(tmp_path, pretend):
    attached = tw.compile(network(weights(0)), TWO_LEVELS, keep_params_as_input=True)
    code, params = tw.detach_params(attached)
    assert not code.get_params()
    code.export_library(tmp_path / "code.tar")
    pretend("nehalem")
    x = normal(2, 3, 9, 9)
    got = run(tw.load_module(tmp_path / "code.tar"), "main", x, *params["main"])
    assert_close(got, reference(network(weights(0)), {"x": x}))


def test_detaching_needs_no_run():
    target = "llvm -mtriple=aarch64-linux-gnu -mcpu=generic,neoverse-n1"
    _, params = tw.detach_params(tw.compile(dynamic()[0], target, keep_params_as_input=True))
    assert_close([x.numpy() for x in params["main"]], [normal(6, 5), normal(5)], 0)


def test_a_model_without_weights(tmp_path):
    model = make_model([node("Neg", "x", "y")], IMAGE)
    tw.compile(model, TWO_LEVELS).export_library(tmp_path / "m.tar")
    assert_close(tw.load_module(tmp_path / "m.tar").run(IMAGE), [-IMAGE["x"]])


def test_stepping_and_timing(files):
    loaded = tw.load_module(files / "m.so")
    assert_computes(tw.DebugGraphModule(loaded["debug_create"]()), layers(), IMAGE)
    assert loaded["time_kernels"](IMAGE, 0.0)


@pytest.mark.filterwarnings("error")
def test_a_tuning_record_applies_to_its_own_level(tmp_path):
    model = make_model([node("MatMul", "x w", "y")], {"x": (8, 8)}, {"w": normal(8, 32)})
    with driver.applying({}) as choices:
        tw.compile(model, V2, pipeline=copy)
    (key,) = choices.decisions
    ((name, tiles),) = choices.config(key).items()
    identity = tuning_log.identity(parse_target(V2))
    log = [tuning_log.Record(key, identity, {name: tiles | {"rows": 1}}, "kept", 0.5)]
    tuning_log.append(path := tmp_path / "log.jsonl", log)
    tuned = tw.compile(model, TWO_LEVELS, tuning_log=path).artifact.levels.each
    sources = [re.sub(r"tw_level\d_", "tw_", level.artifact.source) for level in tuned]
    assert sources[0] == tw.compile(model, V3).get_source()
    assert sources[1] == tw.compile(model, V2, tuning_log=path).get_source()
    assert sources[1] != tw.compile(model, V2).get_source()
    with pytest.raises(tw.Error, match=f"tuning takes one CPU at a time.*'{V3}'"):
        tw.tune(model, target=TWO_LEVELS, log=path)


def test_a_server_picks_its_level(lib, pretend):
    require_module("grpc")
    pretend("nehalem")  # After `lib` has chosen for itself. The server is in this process.
    with tw.rpc.LocalSession() as session:
        remote = session.load_module(lib)
        assert_close(remote.run(IMAGE), reference(layers(), IMAGE))
        assert remote.target == V2


@runs_released_files
def test_beside_a_released_library(files):
    old, new = tw.load_module(RELEASED / "v1.so"), tw.load_module(files / "m.so")
    assert_close(new.run(IMAGE), reference(layers(), IMAGE))
    assert_close(old.run({"x": np.zeros((1, 6), np.float32)}), [np.float32([[0, 1, 2, 3, 4]])])


def test_damaged_weights_are_refused(files, lib, tmp_path):
    largest = max(lib.artifact.weights, key=np.size).tobytes()
    (tmp_path / "m.tar").write_bytes((files / "m.tar").read_bytes().replace(largest, largest[::-1]))
    with pytest.raises(tw.Error, match=r"checksum of weights\.bin does not match"):
        tw.load_module(tmp_path / "m.tar")


@pytest.mark.parametrize("sources", ["[]", "[99]", "[-1]"])
def test_sources_that_do_not_fit_are_refused(files, tmp_path, sources):
    parts, name = tmp_path / "parts", "levels/1/packing/sources.json"
    with tarfile.open(files / "m.tar") as tar:
        tar.extractall(parts, filter="data")
    (parts / name).write_text(sources)
    checksums = json.loads((parts / "checksums.json").read_text())
    checksums[name] = zlib.crc32(sources.encode())
    (parts / "checksums.json").write_text(json.dumps(checksums))
    with tarfile.open(tmp_path / "m.tar", "w") as tar:
        tar.add(parts, ".")
    with pytest.raises(tw.Error, match=f"its {name} is malformed"):
        tw.load_module(tmp_path / "m.tar")
