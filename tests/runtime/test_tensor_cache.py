import hashlib
import json

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.models import normal
from tilewright import dtypes
from tilewright import tensor_cache as cache

A, B, C = normal(3, 4), normal(5), np.arange(4)


@pytest.fixture(autouse=True)
def emptied():
    yield
    cache.clear()


def assert_cached(want):
    for name, array in want.items():
        got = cache.get(name)
        assert (got.dtype, got.shape) == (array.dtype.name, array.shape), name
        np.testing.assert_array_equal(got.numpy(), array, name)


def write_shards(folder, *, index=True):
    shards = {"m-1.safetensors": {"a": A, "b": B}, "m-2.safetensors": {"c": C}}
    for file, arrays in shards.items():
        (folder / file).write_bytes(tw.save_param_dict(arrays))
    if index:
        write_index(folder, {name: file for file, arrays in shards.items() for name in arrays})


def write_index(folder, weight_map):
    (folder / "m.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))


def test_update_stores_its_own_copy_of_a_borrowed_tensor():
    memory = A.copy()
    cache.update("a", tw.from_dlpack(memory))
    memory[...] = 0
    assert_cached({"a": A})


def test_update_replaces_only_when_told_to():
    cache.update("a", A)
    with pytest.raises(tw.Error, match=r"already has 'a'.*override"):
        cache.update("a", B)
    assert_cached({"a": A})
    cache.update("a", B, override=True)
    assert_cached({"a": B})


def test_remove_and_clear():
    cache.update("a", A)
    cache.update("b", B)
    held = cache.get("a")
    cache.remove("a")
    cache.remove("a")
    assert cache.get("a") is None
    assert_cached({"b": B})
    cache.clear()
    assert cache.get("b") is None
    np.testing.assert_array_equal(held.numpy(), A)


@pytest.mark.parametrize("family", ["tensor_cache", "ndarray_cache"])
def test_under_the_names_of_tvm(family, tmp_path):
    def call(name, *arguments):
        return tw.get_global_func(f"vm.builtin.{name}")(*arguments)

    write_shards(tmp_path)
    call(f"{family}.load", str(tmp_path), 1, 0)
    call(f"{family}.update", "p_0", tw.tensor(A))
    call(f"{family}.update", "p_1", tw.tensor(B), True)
    a, c, p0, p1 = (call(f"{family}.get", name) for name in ("a", "c", "p_0", "p_1"))
    assert_cached({"a": A, "c": C, "p_0": A, "p_1": B})
    assert call("param_array_from_cache", "p", -1) == [p0, p1]
    assert call("param_array_from_cache", "p", 1) == [p0]
    assert call("param_array_from_cache_by_name", ["c", "a"]) == [c, a]
    assert call("param_array_from_cache_by_name_unpacked", "c", "a") == [c, a]
    call(f"{family}.remove", "a")
    assert cache.get("a") is None
    call(f"{family}.clear")
    assert call("param_array_from_cache", "p", -1) == []


def test_bad_requests():
    cache.update("p_0", A)
    with pytest.raises(tw.Error, match="argument 1 has the type int"):
        cache.param_array_from_cache_by_name_unpacked("p_0", 7)
    with pytest.raises(tw.Error, match="lacks 'p_1', 'p_2'"):
        cache.param_array_from_cache("p", 3)
    with pytest.raises(tw.Error, match="list of names"):
        cache.param_array_from_cache_by_name("p_0")
    with pytest.raises(tw.Error, match="must be a string, not 0"):
        cache.update(0, A)


@pytest.mark.parametrize("index", [True, False])
def test_loads_sharded_safetensors(tmp_path, index):
    write_shards(tmp_path, index=index)
    (tmp_path / "._m-1.safetensors").write_bytes(b"metadata from macOS")
    cache.load(tmp_path)
    assert_cached({"a": A, "b": B, "c": C})


def test_a_tensor_and_its_file_never_change_each_other(tmp_path):
    write_shards(tmp_path)
    file = tmp_path / "m-1.safetensors"
    before = file.read_bytes()
    cache.load(file)
    cache.get("b").copyfrom(-B)
    assert file.read_bytes() == before
    cache.load(file)
    file.write_bytes(tw.save_param_dict({"a": -A, "b": -B}))
    assert_cached({"a": A, "b": B})
    file.write_bytes(b"")
    assert_cached({"a": A, "b": B})


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [
        ({"a": "m-1.safetensors", "c": "absent.safetensors"}, r"absent\.safetensors: No such"),
        ({"a": "m-1.safetensors", "d": "m-2.safetensors"}, "puts 'd' in m-2"),
        ({"a": "../m-1.safetensors"}, "outside the model's folder"),
        ({"a": "m\0"}, "null"),
        (["a"], "not a well-formed index"),
    ],
)
def test_a_bad_index_loads_nothing(tmp_path, weight_map, message):
    write_shards(tmp_path)
    write_index(tmp_path, weight_map)
    with pytest.raises(tw.Error, match=message):
        cache.load(tmp_path)
    assert cache.get("a") is None


def write_tvm_cache(folder):
    data = A.tobytes()
    record = {"name": "a", "shape": A.shape, "dtype": A.dtype.name, "format": "raw"}
    shard = {"dataPath": "0.bin", "format": "raw-shard", "md5sum": hashlib.md5(data).hexdigest()}
    shard |= {"nbytes": len(data), "records": [record | {"nbytes": len(data), "byteOffset": 0}]}
    (folder / "0.bin").write_bytes(data)
    (folder / "tensor-cache.json").write_text(json.dumps({"records": [shard]}))


@pytest.mark.parametrize("write", [write_shards, write_tvm_cache])
def test_shards_may_be_links_only_into_the_folder_of_their_index(tmp_path, write):
    (blobs := tmp_path / "blobs").mkdir()
    (snapshot := tmp_path / "snapshots" / "main").mkdir(parents=True)
    write(snapshot)

    def move_to_blobs(file):
        file.rename(blob := blobs / hashlib.sha256(file.read_bytes()).hexdigest())
        file.symlink_to(f"../../blobs/{blob.name}")

    (index,) = snapshot.glob("*.json")
    for file in set(snapshot.iterdir()) - {index}:
        move_to_blobs(file)
    with pytest.raises(tw.Error, match=r"leads to '.*blobs.*', outside"):
        cache.load(snapshot)
    assert cache.get("a") is None
    move_to_blobs(index)  # Now it is Hugging Face's cache.
    cache.load(snapshot)
    assert_cached({"a": A})


def test_a_damaged_shard_of_tvm_is_refused(tmp_path):
    write_tvm_cache(tmp_path)
    (tmp_path / "0.bin").write_bytes(bytes(A.nbytes))
    with pytest.raises(tw.Error, match=r"0\.bin: its MD5 sum"):
        cache.load(tmp_path)


def test_bad_folders(tmp_path):
    with pytest.raises(tw.Error, match=r"no \*\.safetensors"):
        cache.load(tmp_path)
    write_shards(tmp_path, index=False)
    saved = (tmp_path / "m-2.safetensors").read_bytes()
    (tmp_path / "m-3.safetensors").write_bytes(saved)
    with pytest.raises(tw.Error, match="two of its files hold 'c'"):
        cache.load(tmp_path)
    (tmp_path / "m-3.safetensors").write_bytes(saved[:-1])
    with pytest.raises(tw.Error, match=r"m-3\.safetensors: it is truncated"):
        cache.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("encoding", ["raw", "f32-to-bf16"])
def test_loads_what_tvm_dumps(tmp_path, encoding):
    tvmjs = require_module("tvm.contrib.tvmjs")
    bfloat16 = dtypes.to_numpy("bfloat16")
    arrays = {
        "odd": np.arange(3, dtype=np.int8),  # It leaves the next ones unaligned.
        "ids": C,
        "half": B.astype(np.float16),
        "brain": B.astype(bfloat16),
        "scalar": np.array(1.7, np.float32),
        **{f"large_{i}": normal(500, 400, seed=i) for i in range(3)},
    }
    tvmjs.dump_tensor_cache(arrays, str(tmp_path), encoding, shard_cap_mb=1, show_progress=False)
    shards = sorted(tmp_path.glob("*.bin"))
    assert len(shards) > 1
    if encoding == "f32-to-bf16":
        floats = {name: x for name, x in arrays.items() if x.dtype == np.float32}
        arrays |= {name: x.astype(bfloat16).astype(np.float32) for name, x in floats.items()}
    cache.load(tmp_path)
    assert_cached(arrays)
    assert np.asarray(cache.get("ids")).flags.aligned

    cache.clear()
    shards[0].write_bytes(shards[0].read_bytes()[:-1])
    with pytest.raises(tw.Error, match=r"params_shard_0\.bin: it has \d+ bytes, but the index"):
        cache.load(tmp_path)
