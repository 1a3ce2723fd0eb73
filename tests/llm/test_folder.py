import shutil

import onnx
import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.llm import folders
from tests.models import make_model, node
from tilewright.llm.config import Config
from tilewright.llm.folder import Graphs, choose_graphs, open_folder

PUBLISHED = [
    f"onnx/{stem}{variant}.onnx"
    for stem in ("encoder_model", "decoder_model_merged")
    for variant in ("", "_q4")
]


def test_a_variant_picks_its_files(tmp_path):
    got = choose_graphs(PUBLISHED, Config(tmp_path), "q4", "there")
    assert got == Graphs("onnx/decoder_model_merged_q4.onnx", None, "onnx/encoder_model_q4.onnx")
    with pytest.raises(tw.Error, match=r"no model_q8.onnx .* only onnx/decoder_model_merged.onnx"):
        choose_graphs(PUBLISHED, Config(tmp_path), "q8", "there")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_windows_saves_it(tmp_path, encoding):
    text = '{"eos_token_id": null,\r\n"text_config": {"eos_token_id": [1, 2], "n_ctx": 7}}'
    (tmp_path / "config.json").write_text(text, encoding)
    assert (Config(tmp_path).end_tokens, Config(tmp_path).context_length) == ({1, 2}, 7)


def test_what_is_wrong_with_a_folder_is_named(tmp_path, load):
    def refused(folder, message):
        with pytest.raises(tw.Error, match=message):
            load(folder)

    refused(str(tmp_path / "absent"), "there is no folder")
    refused(tmp_path, "has no ONNX model; export it with")
    onnx.save(make_model([node("Relu", "pixels", "y")], {"pixels": (2,)}), tmp_path / "model.onnx")
    refused(tmp_path, "has the input 'pixels', so it is no decoder")
    refused(tmp_path / "model.onnx", "is a file; pass the folder")
    folders.write_json(tmp_path / "config.json", n_positions="many")
    refused(tmp_path, r"n_positions in .*config.json must be a whole number, not 'many'")
    (tmp_path / "config.json").write_text('{"a": 1,}')
    refused(tmp_path, r"config.json is not JSON \(.*line 1")


def test_a_name_downloads_only_what_it_needs(tmp_path, monkeypatch):
    hub = require_module("huggingface_hub")
    needed = ["cpu/config.json", "cpu/onnx/model_q4.onnx", "cpu/onnx/model_q4.onnx_data"]
    files = [*needed, "cpu/onnx/model.onnx", "cpu/modeling.py", "gpu/model_q4.onnx", "config.json"]

    def download(repository, allow_patterns):
        assert repository == "owner/model"
        for name in {*files} & {*allow_patterns}:
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("{}")
        return str(tmp_path)

    def unreachable(repository):
        raise OSError("no network")

    def cached(repository, name):
        return str(tmp_path / name) if (tmp_path / name).exists() else None

    monkeypatch.setattr(hub, "snapshot_download", download)
    monkeypatch.setattr(hub, "try_to_load_from_cache", cached)
    for listing in (lambda repository: files, unreachable):
        monkeypatch.setattr(hub, "list_repo_files", listing)
        folder, _, graphs = open_folder("owner/model/cpu", "q4")
        assert (folder, graphs) == (tmp_path / "cpu", Graphs("onnx/model_q4.onnx"))
    assert sorted(str(x.relative_to(tmp_path)) for x in tmp_path.rglob("*.*")) == needed
    shutil.rmtree(tmp_path / "cpu/onnx")
    with pytest.raises(tw.Error, match="cannot be downloaded from Hugging Face: no network"):
        open_folder("owner/model/cpu", "q4")


@pytest.mark.slow
def test_a_published_repository_without_onnx_files_says_how_to_export():
    require_module("huggingface_hub")
    with pytest.raises(tw.Error, match=r"t5-small has no (ONNX model|model_absent.onnx)"):
        open_folder("google-t5/t5-small", "absent")
