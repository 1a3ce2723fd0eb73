import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import onnx
import pytest

import tilewright as tw
from tests.models import assert_close, reference
from tests.runtime.deployed import dynamic
from tilewright.compiler import cache

MODEL, FEEDS = dynamic()


@pytest.fixture(scope="module")
def artifact():
    return tw.compile(MODEL).artifact


@pytest.fixture
def builds(artifact):
    """Asks the cache for a module, checks that it works, and tells whether it had to be built."""

    def ask(model=MODEL, meanwhile=lambda: None, **options):
        built = []

        def build():
            built.append(meanwhile())
            return artifact

        assert_close(cache.cached(model, options, build).run(FEEDS[0]), reference(MODEL, FEEDS[0]))
        return bool(built)

    return ask


def entries(folder: Path) -> set[Path]:
    return set(folder.glob("*.tilewright.tar"))


def test_the_key_is_the_model_the_options_and_the_compiler(builds, monkeypatch):
    assert [builds(), builds(), builds(dynamic()[0])] == [True, False, False]
    assert builds(dynamic(seed=1)[0])
    assert [builds(opt_level=1), builds(opt_level=2), builds(opt_level=1)] == [True, True, False]
    monkeypatch.setattr(cache, "_compiler_digest", lambda: "edited")
    assert builds()


def test_files_of_one_size_are_told_apart(builds, tmp_path):
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    for seed, path in enumerate(paths):
        onnx.save(dynamic(seed=seed)[0], path)
    assert paths[0].stat().st_size == paths[1].stat().st_size
    assert [builds(path) for path in paths * 2] == [True, True, False, False]


def test_the_thread_that_hashes_the_model_gets_the_gil_soon(builds):
    usual, during = sys.getswitchinterval(), []
    assert builds(meanwhile=lambda: during.append(sys.getswitchinterval()))
    assert during[0] < usual == sys.getswitchinterval()


def test_an_edit_of_the_compiler_changes_its_digest(tmp_path, monkeypatch):
    monkeypatch.setattr(cache, "__file__", str(tmp_path / "compiler" / "cache.py"))
    (tmp_path / "passes").mkdir()
    digests = set()
    others = [(f"a.{suffix}", "x") for suffix in ("ll", "h", "cuh")]
    for name, text in [("a.py", "x = 1"), ("a.py", "x = 2"), *others]:
        (tmp_path / "passes" / name).write_text(text)
        digests.add(cache._compiler_digest.__wrapped__())
    assert len(digests) == 5


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[:3000], lambda b: b.swapcase()])
def test_a_damaged_entry_heals(builds, private_compile_cache, damage):
    builds()
    [entry] = entries(private_compile_cache)
    entry.write_bytes(damage(entry.read_bytes()))
    assert [builds(), builds()] == [True, False]


@pytest.mark.parametrize("setting", ["", "off", "file/cache"])
def test_off_or_unwritable(builds, tmp_path, monkeypatch, setting):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "file").touch()
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", setting)
    assert [builds(), builds()] == [True, True]
    assert os.listdir(tmp_path) == ["file"]


def test_the_default_folder_is_private(builds, tmp_path, monkeypatch):
    monkeypatch.delenv("TILEWRIGHT_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    builds()
    assert len(entries(tmp_path / "tilewright")) == 1
    assert (tmp_path / "tilewright").stat().st_mode & 0o077 == 0


def test_the_least_recently_used_go_first(builds, private_compile_cache, monkeypatch):
    folder, made = private_compile_cache, []
    for index in range(3):
        builds(index=index)
        [entry] = entries(folder) - set(made)
        os.utime(entry, (index, index))
        made.append(entry)
    (mine := folder / "mine.tar").touch()
    os.utime(mine, (0, 0))
    monkeypatch.setattr(cache, "_limit", lambda: 3 * made[0].stat().st_size)
    assert [builds(index=0), builds(index=3)] == [False, True]
    assert [path.exists() for path in made] == [True, False, True]
    assert mine.exists()


def test_the_limit_is_a_setting(builds, private_compile_cache, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT_MB", "0")
    assert builds()
    assert not entries(private_compile_cache)
    monkeypatch.setenv("TILEWRIGHT_CACHE_LIMIT_MB", "4G")
    with pytest.raises(tw.Error, match="TILEWRIGHT_CACHE_LIMIT_MB is '4G'"):
        builds()


def test_a_model_that_changes_while_it_is_compiled_is_not_stored(builds, tmp_path):
    path = tmp_path / "model.onnx"
    onnx.save(MODEL, path)
    builds(path, meanwhile=lambda: path.write_bytes(b"half a download"))
    onnx.save(MODEL, path)
    assert builds(path)


def test_writers_that_race(builds, private_compile_cache):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda index: builds(index=index % 2), range(16)))
    assert len(list(private_compile_cache.iterdir())) == 2
    assert [builds(index=0), builds(index=1)] == [False, False]


@pytest.mark.cuda
def test_a_cuda_module_comes_back_from_the_cache(monkeypatch):
    tw.compile(MODEL, "cuda")
    monkeypatch.setattr("tilewright.compiler.pipeline.compile_model", None)
    assert_close(tw.compile(MODEL, "cuda").run(FEEDS[0]), reference(MODEL, FEEDS[0]))


def test_compile_follows_external_data_and_options(tmp_path, private_compile_cache):
    def check(seed, **options):
        (tmp_path / "data").unlink(missing_ok=True)
        path = tmp_path / "model.onnx"
        onnx.save(
            dynamic(seed)[0], path, save_as_external_data=True, location="data", size_threshold=0
        )
        assert_close(
            tw.compile(path, **options).run(FEEDS[0]), reference(dynamic(seed)[0], FEEDS[0])
        )
        return len(entries(private_compile_cache))

    assert [check(0), check(1), check(0)] == [1, 2, 2]
    assert [check(0, opt_level=0), check(0, input_shapes={"x": (3, 6)})] == [3, 4]


def test_a_hit_in_another_process_does_not_import_the_compiler(tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    tw.compile(tmp_path / "model.onnx")
    script = (
        "import sys, tilewright as tw; tw.compile(sys.argv[1]);"
        "print(*{'onnx', 'xdsl'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path / "model.onnx"]) == b"\n"


@pytest.mark.parametrize("model", [3, "absent.onnx", b"not a model"])
def test_a_bad_model_is_left_to_the_frontend(model):
    with pytest.raises(tw.Error):
        tw.compile(model)
