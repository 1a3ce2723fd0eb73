"""Each example runs as its user would run it, and says what ONNX Runtime would."""

import re
import runpy
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from benchmarks.generators import Reference
from tests.conftest import require_module
from tests.models import reference
from tilewright.compiler import tuning_log
from tilewright.passes.schedule.choices import Choices

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(name: str, *arguments: str) -> str:
    command = [sys.executable, str(EXAMPLES / name), *arguments]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return result.stdout


def load(name: str) -> SimpleNamespace:
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / name)))


def test_demo() -> None:
    demo = load("demo.py")
    image = np.random.default_rng(1).standard_normal(demo.IMAGE, dtype=np.float32)
    (want,) = reference(demo.resnet18(), {"image": image})

    output = run("demo.py")

    top = re.search(r"Top class (\d+), with logit (\S+)", output)
    assert top is not None, output
    assert int(top[1]) == want.argmax()
    assert float(top[2]) == pytest.approx(want.max(), abs=2e-3)
    assert re.search(r"Latency [\d.]+ ms", output)


@pytest.mark.slow
def test_sentence_similarity() -> None:
    require_module("huggingface_hub")
    require_module("tokenizers")
    query, near, far = "A cat sleeps.", "The kitten is taking a long nap.", "Rates rose."

    lines = run("sentence_similarity.py", query, far, near, query).splitlines()

    scores, ranking = zip(*(line.split(maxsplit=1) for line in lines[1:]))
    assert ranking == (query, near, far)
    # The query ran alone and also padded in a batch, and the two must agree.
    assert float(scores[0]) == 1
    assert float(scores[1]) > 0.5 > 0.2 > float(scores[2])


@pytest.mark.slow
def test_generate_text(tmp_path: Path) -> None:
    """On a published model, exported as the example says."""
    transformers = require_module("transformers")
    require_module("onnxruntime_genai")
    name, question = "HuggingFaceTB/SmolLM2-135M-Instruct", "Describe the city of Paris."
    weights = require_module("huggingface_hub").constants.HF_HUB_CACHE
    builder = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", name, "-e", "cpu"]
    settings = ["-p", "fp32", "-o", tmp_path, "-c", weights, "--extra_options", "hf_token=false"]
    subprocess.run([*builder, *settings], check=True, capture_output=True)

    output = run("generate_text.py", str(tmp_path), question)

    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    want, _ = Reference(tmp_path, 1).greedy(prompt, 64)
    assert output.strip() == tokenizer.decode(want).partition(tokenizer.eos_token)[0].strip()
    assert "City of Light" in output


@pytest.mark.slow
def test_pytorch_resnet(tmp_path: Path, monkeypatch: pytest.MonkeyPatch, capsys) -> None:
    transformers = require_module("transformers")
    transformers.set_seed(0)
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[16], depths=[1], layer_type="basic", num_labels=10
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    arguments = [f"--model={tmp_path}", f"--folder={tmp_path}", "--budget=1"]
    monkeypatch.setattr(sys, "argv", ["pytorch_resnet.py", *arguments])

    choices, compile = Choices(), tw.compile

    def watched(*args, **options):
        with choices.in_force():
            return compile(*args, **options | {"tuning_log": ""})

    monkeypatch.setattr(tw, "compile", watched, raising=False)

    load("pytorch_resnet.py").main()

    output = capsys.readouterr().out
    assert re.search(r"[1-9]\d* weights are detached", output)
    assert float(re.findall(r"relative error of (\S+)", output)[0]) < 1e-4
    tuned = {record.kernel for record in tuning_log.read(tmp_path / "tuning.jsonl")}
    assert tuned
    assert tuned <= choices.decisions.keys(), "the log is for other kernels than were compiled"
