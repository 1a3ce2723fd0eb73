"""The manual's snippets run, on a small model, and its links lead somewhere.

tests/test_extending.py runs the tutorial, and tests/test_build.py the IR.
"""

import re
import shlex
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

import tilewright as tw
from tests.conftest import require_module, require_tool
from tests.models import assert_close, make_model, node, normal, reference
from tilewright.cli.main import main

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = make_model(
    [node("MatMul", "x w", "product"), node("Relu", "product", "y")],
    {"x": ("sequence", 6)},
    {"w": normal(6, 5)},
)
X = normal(3, 6)
# A snippet with one of these in it cannot run here.
UNRUNNABLE = (
    "tw.rpc.connect(host, port,",  # A signature.
    "torch_tensor",  # PyTorch cannot use the simulated GPU.
    "remote.cuda()",  # Nor can a server that the snippet starts.
    "-mtriple=aarch64",  # tests/runtime cross-compiles.
)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def snippets(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    found = re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [text for text in found if not any(mark in text for mark in UNRUNNABLE)]


def run_python(page):
    """In order, with the names that the pages take as given. Returns all names at the end."""
    names = {"tw": tw, "np": np, "Path": Path, "model": MODEL, "x": X.copy(), "batches": [X]}
    texts = snippets(page, "python")
    assert texts
    for text in texts:
        if "set_output_zero_copy" in text:
            names["y"] = np.empty((3, 5), np.float32)
        exec(compile(text.replace("budget=300", "budget=1"), page, "exec"), names)
    return names


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("inputs.npz", x=X)
    Path("checkpoint").mkdir()
    weights = dict.fromkeys(["embed.weight", "head.weight"], X)
    Path("checkpoint/model.safetensors").write_bytes(tw.save_param_dict(weights))
    yield
    tw.tensor_cache.clear()


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    ("page", "result"),
    [
        ("README.md", "outputs[0]"),
        ("docs/python-api.md", "y.numpy()"),
        ("docs/deployment.md", "outputs[0]"),
        ("docs/dialects.md", "lib.run({'x': x})[0]"),
        ("docs/from-tvm.md", "y.numpy()"),
        slow("docs/rpc.md", "outputs[0]"),
        slow("docs/tuning.md", "lib.run({'x': x})[0]"),
    ],
)
def test_a_page_computes_the_model(page, result):
    require_tool("cc")
    assert_close([eval(result, run_python(page))], reference(MODEL, {"x": X}))


@pytest.mark.usefixtures("folder")
def test_getting_started():
    require_tool("cc")
    names = run_python("docs/getting-started.md")
    assert_close([names["y"]], reference(names["model"], {"x": names["x"]}))


@pytest.mark.usefixtures("folder")
def test_compiling_for_cuda(capsys):
    require_tool("cc")
    require_module("cuda")
    run_python("docs/cuda.md")
    assert "__global__" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::DeprecationWarning:torch")
def test_pytorch(monkeypatch):
    require_module("torch")
    from torch._dynamo.backends import registry

    from tilewright.torch_backend import backend

    # The entry point is there only if the package was installed since it was declared.
    monkeypatch.setitem(registry._BACKENDS, "tilewright", None)
    monkeypatch.setitem(registry._COMPILER_FNS, "tilewright", backend)
    assert run_python("docs/pytorch.md")["y"].shape == (7, 5)


@pytest.mark.usefixtures("folder")
@pytest.mark.parametrize(
    "pages",
    [
        ["docs/contributing.md"],
        slow(["README.md", "docs/command-line.md", "docs/profiling.md"]),
        slow(["docs/getting-started.md"]),
    ],
    ids=lambda pages: Path(pages[-1]).stem,
)
def test_commands(pages, monkeypatch, capsys):
    require_tool("cc")
    for page in pages:
        if "getting-started" in page:
            run_python(page)
        lines = [shlex.split(x, comments=True) for x in "".join(snippets(page, "sh")).splitlines()]
        commands = [words for words in lines if words[:1] == ["tilewright"]]
        assert commands
        for words in commands:
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as exit_:
                main()
            assert exit_.value.code == 0, (words, capsys.readouterr())


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(), flags=re.MULTILINE | re.DOTALL)


def links(page):
    text = re.sub(r"`[^`\n]*`", "", prose(page))
    return [x for x in re.findall(r"\]\(([^)\s]+)\)", text) if "://" not in x]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere():
    broken = []
    for page in PAGES:
        for link in links(page):
            file, _, anchor = link.partition("#")
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {link}")
    assert broken == []


def test_the_readme_lists_every_page():
    pages = {str(page.relative_to(ROOT)) for page in ROOT.glob("docs/*.md")}
    assert pages - set(links(ROOT / "README.md")) == set()
