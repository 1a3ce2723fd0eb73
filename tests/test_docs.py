"""The manual's snippets run, on a small model, and its links lead somewhere.

The tutorial and the IR are run in tests/compiler. A command that needs another machine, or that
runs tests or benchmarks, is only checked to exist.
"""

import importlib.util
import os
import re
import runpy
import shlex
import subprocess
import sys
import sysconfig
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import onnx
import onnxruntime
import pytest
import typer

import tilewright as tw
from tests.conftest import require_module, require_tool
from tests.llm import folders
from tests.models import assert_close, make_model, node, normal, reference
from tests.test_custom_operators import EXAMPLE, lagged
from tilewright.cli import opt
from tilewright.cli.main import app, main
from tilewright.frontend.building import node as frontend

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "benchmarks" / "README.md", *sorted(ROOT.glob("docs/*.md"))]
MODEL = make_model(
    [node("MatMul", "x w", "product"), node("Relu", "product", "y")],
    {"x": ("sequence", 6)},
    {"w": normal(6, 5)},
)
X = normal(3, 6)
# Python that is no program: a signature, and the outline of a test.
NOT_PROGRAMS = ("tw.rpc.connect(host, port,", "def test_without_races")
# These need more than their page gives them, and have tests of their own.
ON_A_GPU, ON_A_SERVERS_GPU = "torch_tensor", "remote.cuda()"
ON_A_STREAM = "lib.enqueue"
ELSEWHERE = {"exec", "generate", "serve", "--remote", "--ray"}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def snippets(page, language):
    pattern = rf"^```{language}\n(.*?)^```"
    found = re.findall(pattern, (ROOT / page).read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(r"(budget[= ])300", r"\g<1>1", text) for text in found]


def run_python(page, **given):
    """In order, with the names that the pages take as given. Returns all names at the end."""
    names = {"tw": tw, "np": np, "Path": Path, "model": MODEL, "x": X.copy(), "batches": [X]}
    names |= given
    apart = (*NOT_PROGRAMS, ON_A_GPU, ON_A_SERVERS_GPU, ON_A_STREAM)
    texts = [text for text in snippets(page, "python") if not any(x in text for x in apart)]
    assert texts
    for text in texts:
        if "set_output_zero_copy" in text:
            names["y"] = np.empty((3, 5), np.float32)
        exec(compile(text, page, "exec"), names)
    return names


def run_marked(page, mark, **given):
    (text,) = (text for text in snippets(page, "python") if mark in text)
    exec(compile(text, page, "exec"), names := {"tw": tw, "x": X} | given)
    return names


def commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := shlex.split(line, comments=True))]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(MODEL, "model.onnx")
    np.savez("inputs.npz", x=X)
    Path("checkpoint").mkdir()
    weights = dict.fromkeys(["embed.weight", "head.weight"], X)
    Path("checkpoint/model.safetensors").write_bytes(tw.save_param_dict(weights))
    with mock.patch.dict(frontend.OPERATORS):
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


def test_state():
    assert run_python("docs/state.md")["lib"].states[0].in_place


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


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_running_on_a_gpu():
    """PyTorch cannot use the simulated GPU, so Tilewright's tensors stand in for its own."""
    torch = SimpleNamespace(from_dlpack=tw.from_dlpack)
    names = run_marked("docs/cuda.md", ON_A_GPU, torch=torch, torch_tensor=tw.tensor(X, tw.cuda()))
    assert_close([names["outputs"][0], names["y"].numpy()], reference(MODEL, {"x": X}) * 2)
    torch.float32, torch.empty = "float32", tw.empty
    torch.cuda = SimpleNamespace(current_stream=lambda: SimpleNamespace(cuda_stream=0))
    given = {"torch": torch, "lib": names["lib"], "on_the_gpu": tw.tensor(X, tw.cuda())}
    queued = run_marked("docs/cuda.md", ON_A_STREAM, **given)
    assert_close([queued["y"].numpy()], reference(MODEL, {"x": X}))


@pytest.mark.cuda
@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_a_checkpoint_on_a_servers_gpu():
    model = make_model([node("Mul", "x w", "y")], {"x": X.shape, "w": X.shape})
    remote = tw.rpc.LocalSession()
    lib = remote.load_module(tw.compile(model, "cuda"))
    names = run_marked(
        "docs/rpc.md", ON_A_SERVERS_GPU, remote=remote, lib=lib, names=["head.weight"]
    )
    assert_close([names["y"].numpy()], [X * X])


@pytest.mark.usefixtures("folder")
def test_custom_operators():
    model = onnx.parser.parse_model(runpy.run_path(EXAMPLE)["MODEL"])
    del frontend.OPERATORS["com.example.Snake"], frontend.OPERATORS["com.example.Autocorrelation"]
    run_python("docs/custom-operators.md")
    assert_close(tw.compile(model).run({"x": X}), [lagged(X)])


@pytest.mark.usefixtures("folder")
def test_operators():
    nodes = [node("Softsign", "ids", "y"), node("Neg", "mask", "z")]
    model = make_model(nodes, dict.fromkeys(["ids", "mask"], ("batch", "length")), {}, ["y", "z"])
    feeds = {"ids": X, "mask": X}
    names = run_python("docs/operators.md", model=model, **vars(frontend))
    assert frontend.OPERATORS["Softsign"] is names["softsign"]
    assert_close(tw.compile(model, opt_level=0).run(feeds), reference(model, feeds))


def test_the_architecture_page_shows_the_real_ir():
    """An excerpt's first line says where it is from, and `…` stands for anything."""
    page = "docs/architecture.md"
    names = run_python(page, onnx=onnx)
    excerpts = snippets(page, "mlir") + snippets(page, "llvm")
    assert len(excerpts) == 6
    for excerpt in excerpts:
        comment, *lines = map(str.strip, excerpt.splitlines())
        text = eval(comment.lstrip("/; "), names)
        patterns = (
            "(?:.*\n)*?" if line == "…" else " *" + re.escape(line).replace("…", ".*") + "\n"
            for line in lines
        )
        found = re.search("^" + "".join(patterns), text, re.MULTILINE)
        assert found, excerpt


def test_generation(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config = folders.recurrent(Path("smollm2")) / "config.json"
    config.write_text("{}")  # This model needs no limit on its context.
    names = run_python("docs/generation.md")
    want = folders.Reference(Path("smollm2")).logits(names["sequence"].tokens)
    assert_close([names["logits"]], [want])
    assert len(names["chat"].messages) == 5


def test_the_onnx_backend():
    model = make_model([node("Softmax", "x", "logits")], {"x": X.shape})
    outputs = run_python("docs/onnx-backend.md", model=model)["outputs"]
    assert_close([outputs["logits"]], reference(model, {"x": X}))


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_inside_onnx_runtime(monkeypatch):
    require_tool("cc")
    session = onnxruntime.InferenceSession
    monkeypatch.setattr(session, "__init__", session.__init__)  # This undoes `install` afterwards.
    want = reference(MODEL, {"x": X})
    names = run_python("docs/onnx-runtime.md")
    got = [*names["outputs"], *names.pop("session").run(None, {"x": X})]
    onnxruntime.unregister_execution_provider_library("Tilewright")
    assert_close(got, want * 2)


@pytest.mark.slow
@pytest.mark.usefixtures("folder")
def test_the_c_api(monkeypatch):
    require_tool("cc")
    nodes = [node("GlobalAveragePool", "input", "mean"), node("Cos", "mean", "y")]
    onnx.save(make_model(nodes, {"input": ("batch", 3, 224, 224)}), "model.onnx")
    Path("main.c").write_text(snippets("docs/c-api.md", "c")[0])
    Path("examples").symlink_to(ROOT / "examples")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    printed = subprocess.check_output(["sh", "-ec", "".join(snippets("docs/c-api.md", "sh"))])
    assert b"output y [1, 3, 1, 1]" in printed
    assert float(subprocess.check_output("./main")) == pytest.approx(np.cos(0))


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
        slow(["docs/tuning.md"]),
        slow(["docs/deployment.md"]),
    ],
    ids=lambda pages: Path(pages[-1]).stem,
)
def test_commands(pages, monkeypatch, capsys):
    require_tool("cc")
    for page in pages:
        if "getting-started" in page:
            run_python(page)
        if "deployment" in page:
            require_tool("aarch64-linux-gnu-gcc")
        here = [x for x in commands(page) if x[0] == "tilewright" and not ELSEWHERE & set(x)]
        assert here
        for words in here:
            monkeypatch.setattr(sys, "argv", words)
            with pytest.raises(SystemExit) as exit_:
                main()
            assert exit_.value.code == 0, (words, capsys.readouterr())


@pytest.mark.usefixtures("folder")
def test_tilewright_opt(monkeypatch, capsys):
    Path("model.mlir").write_text(snippets("docs/dialects.md", "mlir")[0])
    lines = commands("docs/dialects.md")
    assert lines
    for words in lines:
        monkeypatch.setattr(sys, "argv", words)
        opt.main()
        assert "tir.func" in capsys.readouterr().out


def test_every_command_exists():
    """With its options, if it is one of `tilewright`. None is run."""
    root, makefile = typer.main.get_command(app), (ROOT / "Makefile").read_text()
    for words in (words for page in PAGES for words in commands(page)):
        program, *arguments = words[1:] if "=" in words[0] else words
        if program == "tilewright":
            root.commands[arguments[0]].make_context(arguments[0], arguments[1:])
        elif program == "make":
            assert f"\n{arguments[0]}:" in makefile, words
        elif program.endswith("python") and arguments[0] == "-m":
            assert importlib.util.find_spec(arguments[1]), words


def test_every_page_with_a_program_is_tested():
    tested = re.findall(r'[/"]([\w-]+\.md)"', Path(__file__).read_text())
    programs = {
        page.name
        for page in PAGES
        for text in snippets(page, "python")
        if not any(mark in text for mark in NOT_PROGRAMS)
    }
    assert programs - {*tested, "extending.md"} == set()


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
    assert {*pages, "CHANGELOG.md"} - set(links(ROOT / "README.md")) == set()
