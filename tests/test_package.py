"""The package as a user installs it, from a wheel or with git, and runs it outside the checkout."""

import os
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.conftest import require_module, require_tool
from tests.models import assert_close, make_model, node, normal, reference

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
PYTHONS = [x.split()[-1] for x in PROJECT["classifiers"] if "Python :: 3." in x]
MODEL = make_model(
    [node("Conv", "x w", "features"), node("Softmax", "features", "y")],
    {"x": ("batch", 2, 5, 5)},
    {"w": normal(4, 2, 2, 2)},
)
FEEDS = {"x": normal(3, 2, 5, 5)}
MISSING_EXTRAS = {
    "check": "check model.onnx",
    "nvrtc": "compile model.onnx -o gpu.tar --target 'cuda -arch=sm_90'",
    "ray": "tune model.onnx --log log.jsonl --ray 127.0.0.1:0",
    "rpc": "serve --host 127.0.0.1 --port 0",
}


def shell(script, folder, status=0, **variables):
    """What the script prints. It cannot import the checkout, and compiles with no cache."""
    environment = {name: x for name, x in os.environ.items() if not name.startswith("PYTHON")}
    result = subprocess.run(
        ["sh", "-ec", script],
        cwd=folder,
        env=environment | {"TILEWRIGHT_CACHE_DIR": "off"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == status, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as one commit, so that what is not committed yet is tested too."""
    require_tool("git")
    folder = tmp_path_factory.mktemp("repository")
    script = """
        git init --quiet
        git --work-tree="$ROOT" add --all
        git -c user.name=test -c user.email=test@example.com commit --quiet --no-gpg-sign -m test
        git checkout --quiet .
    """
    shell(script, folder, ROOT=str(ROOT))
    return folder


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    shell('"$EXE" -m pip wheel --no-deps "$FROM"', folder, EXE=sys.executable, FROM=str(repository))
    (path,) = folder.glob("tilewright-*-py3-none-any.whl")
    return path


def test_the_wheel_has_the_whole_package_and_nothing_else(wheel, repository):
    with zipfile.ZipFile(wheel) as archive:
        packed = {name for name in archive.namelist() if ".dist-info/" not in name}
    files = (path for path in (repository / "tilewright").rglob("*") if path.is_file())
    assert packed == {str(path.relative_to(repository)) for path in files}
    assert {"tilewright/py.typed", "tilewright/include/tilewright.h"} <= packed
    assert {".ll", ".cuh", ".c", ".html"} <= {Path(name).suffix for name in packed}


@pytest.mark.parametrize("version", [PYTHONS[0], PYTHONS[-1]])
def test_each_install_does_the_main_job(version, wheel, repository, tmp_path):
    require_tool("cc")
    running = "{}.{}".format(*sys.version_info) == version
    python = sys.executable if running else require_tool(f"python{version}")
    shell('"$EXE" -m venv venv', tmp_path, EXE=python)
    onnx.save(MODEL, tmp_path / "model.onnx")
    np.savez(tmp_path / "inputs.npz", **FEEDS)
    (tmp_path / "main.c").write_text("""
        #include "tilewright.h"
        int main(void) {
          tw_model *model;
          tw_instance *instance;
          if (tw_model_linked(&model) || tw_create(model, NULL, &instance)) return 1;
          return tw_num_inputs(instance) != 1;
        }
    """)
    job = """
        pip install --quiet --no-compile --constraint "$PINS" "$SOURCE"
        tilewright compile model.onnx -o model.so
        tilewright run model.so -i inputs.npz -o outputs.npz
        cc main.c "$(tilewright c-flags | cut -d' ' -f1)" ./model.so -o main
        ./main
    """
    variables = {
        "PATH": f"{tmp_path / 'venv' / 'bin'}{os.pathsep}{os.environ['PATH']}",
        "PINS": str(ROOT / "constraints.txt"),
    }

    def install_and_run(source):
        shell(job, tmp_path, SOURCE=source, **variables)
        with np.load(tmp_path / "outputs.npz") as outputs:
            assert_close([outputs["y"]], reference(MODEL, FEEDS))

    install_and_run(f"git+{repository.as_uri()}")
    shell("pip uninstall --yes tilewright; rm model.so main outputs.npz", tmp_path, **variables)
    install_and_run(str(wheel))

    assert "relax-fuse" in shell("tilewright-opt --help", tmp_path, **variables)
    for extra, command in MISSING_EXTRAS.items():
        assert extra in PROJECT["optional-dependencies"]
        printed = shell(f"tilewright {command}", tmp_path, status=1, **variables)
        assert f"the {extra} extra, with `pip install " in printed


def test_pytorch_finds_the_backend_by_name(wheel, tmp_path):
    require_module("torch")
    (tmp_path / "main.py").write_text("""if True:
        import sys, torch

        net, x = torch.nn.Linear(4, 3), torch.ones(2, 4)
        with torch.inference_mode():
            torch.testing.assert_close(torch.compile(net, backend="tilewright")(x), net(x))
        print(sys.modules["tilewright.compiler.pipeline"].__file__)
    """)
    script = '"$EXE" -m pip install --no-deps --no-compile --target site "$WHEEL"; "$EXE" main.py'
    site = str(tmp_path / "site")
    assert site in shell(script, tmp_path, EXE=sys.executable, WHEEL=str(wheel), PYTHONPATH=site)
