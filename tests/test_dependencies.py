"""What Tilewright asks of its environment, and what it says when that is missing."""

import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import onnx
import pytest

from tests.models import make_model, node
from tilewright.extras import EXTRAS, missing_extra

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def requirements(extra):
    for requirement in PROJECT["optional-dependencies"][extra]:
        inner = re.fullmatch(r"tilewright\[(\w+)\]", requirement)
        yield from requirements(inner[1]) if inner else [requirement]


@pytest.mark.parametrize("extra", EXTRAS)
def test_a_missing_extra_gets_the_command_that_installs_its_packages(extra):
    (command,) = re.findall("`(.*)`", str(missing_extra(extra, "it needs one", "none found")))
    assert shlex.split(command) == ["pip", "install", *requirements(extra)]


def test_no_page_installs_tilewright_from_an_index():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
    by_name = re.compile(r"pip install\s+['\"]?tilewright(?! @|\[[\w,]+\] @)")
    assert [page.name for page in pages if by_name.search(page.read_text())] == []


def test_an_onnx_that_lacks_an_operator_fails_only_the_models_that_use_it(tmp_path):
    for op in ("Relu", "Shrink"):
        onnx.save(make_model([node(op, "x", "y")], {"x": (2,)}), tmp_path / f"{op}.onnx")
    script = """if True:
        import sys, numpy as np, onnx.defs, tilewright as tw

        onnx.defs.deregister_schema("Shrink", onnx.defs.get_schema("Shrink").since_version, "")
        print(*tw.compile(f"{sys.argv[1]}/Relu.onnx").run({"x": np.float32([-1, 2])}))
        try:
            tw.compile(f"{sys.argv[1]}/Shrink.onnx")
        except tw.Error as error:
            print(error)
    """
    printed = subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=ROOT, text=True)
    assert printed.startswith("[0. 2.]")
    assert re.search("Shrink is newer than the installed onnx .*pip install --upgrade", printed)


def test_the_package_runs_as_the_command(tmp_path):
    command = [sys.executable, "-m", "tilewright", "inspect", tmp_path / "absent.onnx"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.match("error: .*absent.onnx", done.stderr)
