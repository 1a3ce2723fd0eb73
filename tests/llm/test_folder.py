import os
import subprocess
import sys

import onnx
import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.llm import folders, hub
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


@pytest.mark.slow
def test_a_name_is_downloaded_and_answers_then_and_offline(tmp_path, model):
    """The real client makes the real cache, in which each file is a link to a blob."""
    require_module("huggingface_hub")
    inner = folders.genai(tmp_path / "repository/cpu")
    graph = onnx.load(inner / "tiny.onnx")
    (inner / "tiny.onnx").unlink()
    (inner / "onnx").mkdir()
    external = {"save_as_external_data": True, "location": "model_q4.onnx_data"}
    onnx.save(graph, inner / "onnx/model_q4.onnx", **external)
    needed = {x.relative_to(inner.parent) for x in inner.rglob("*.*")}
    for name in "onnx/model.onnx", "modeling.py", "../config.json":
        (inner / name).write_text("not needed")

    def answer(address, home="home"):
        command = [sys.executable, "-m", "tilewright", "generate", "owner/model/cpu", "Why?"]
        command += ["--variant", "q4", "--max-tokens", "9"]
        settings = {"HF_ENDPOINT": address, "HF_HUB_CACHE": str(tmp_path / home)}
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    with hub.serving("owner/model", inner.parent) as address:
        online = answer(address)
    want = "".join(model.generate("Why?", max_tokens=9)) + "\n"
    offline = answer(address)
    assert online.stdout == offline.stdout == want, online.stderr
    assert "Retrying" not in offline.stderr
    (snapshot,) = tmp_path.glob("home/*/snapshots/*")
    assert {x.relative_to(snapshot) for x in snapshot.rglob("*.*")} == needed
    assert "cannot be downloaded from Hugging Face" in answer(address, "empty").stderr


@pytest.mark.slow
def test_a_published_repository_without_onnx_files_says_how_to_export():
    require_module("huggingface_hub")
    with pytest.raises(tw.Error, match=r"t5-small has no (ONNX model|model_absent.onnx)"):
        open_folder("google-t5/t5-small", "absent")
