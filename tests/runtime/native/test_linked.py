"""A C program that is linked straight to an exported model: on this machine, and under QEMU."""

import subprocess
from pathlib import Path

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.models import assert_close, reference
from tests.passes.graph.narrow_products import attention, byte_products, exact_products
from tests.runtime.deployed import X86_LEVELS, classifier, dynamic, integer_product, low_bit_product
from tilewright.runtime import native
from tilewright.runtime.host.features import host_architecture

on_x86 = pytest.mark.skipif(host_architecture() != "x86_64", reason="it emulates from x86-64")
ARM = "llvm -mtriple=aarch64-linux-gnu"


class Host:
    """run_model.c, linked to a model."""

    def __init__(self, folder: Path, case, target="llvm", compiler="cc"):
        self.folder = folder
        self.model, self.feeds = case
        self.library = folder / "model.so"
        command = [require_tool(compiler), native.compiler_flags()[0], "-o", folder / "run"]
        self.lib = tw.compile(self.model, target)
        self.lib.export_library(self.library)
        subprocess.check_call([*command, Path(__file__).with_name("run_model.c"), self.library])

    def run(self, feed, *emulator):
        [x] = feed.values()
        x.tofile(self.folder / "in")
        command = [*emulator, "./run", "in", "out", *map(str, x.shape)]
        return subprocess.run(command, cwd=self.folder, capture_output=True, text=True)

    def assert_right(self, *emulator, tolerance=1e-4):
        """Returns the target of the code that ran."""
        for feed in self.feeds:
            result = self.run(feed, *emulator)
            assert result.returncode == 0, result.stderr
            [want] = reference(self.model, feed)
            got = np.fromfile(self.folder / "out", np.float32).reshape(want.shape)
            assert_close([got], [want], tolerance)
        return result.stdout

    def assert_refused(self, message, *emulator):
        result = self.run(self.feeds[0], *emulator)
        assert result.returncode == 1
        assert message in result.stderr


def qemu_arm(*options):
    return require_tool("qemu-aarch64"), "-L", "/usr/aarch64-linux-gnu", *options


@pytest.mark.parametrize("case", [classifier, dynamic])
def test_linked_and_then_stripped(tmp_path, case):
    host = Host(tmp_path, case())
    host.assert_right()
    subprocess.check_call([require_tool("strip"), host.library])
    host.assert_right()


def test_damaged_weights(tmp_path):
    host = Host(tmp_path, classifier())
    data = host.library.read_bytes()
    start = data.index(max(host.lib.artifact.weights, key=np.size).tobytes())
    host.library.write_bytes(data[:start] + bytes(64) + data[start + 64 :])
    host.assert_refused("weights were altered")
    host.library.write_bytes(data[:start])
    host.assert_refused("weights were truncated")


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("case", [classifier, dynamic])
def test_cross_compiled(tmp_path, case):
    host = Host(tmp_path, case(), ARM, "aarch64-linux-gnu-gcc")
    host.assert_right(*qemu_arm("-cpu", "cortex-a53"))
    host.lib.export_library(tmp_path / "model.tar")
    for path in (host.library, tmp_path / "model.tar"):
        with pytest.raises(tw.Error, match="compiled for aarch64"):
            tw.load_module(path)


@on_x86
@pytest.mark.slow
def test_an_older_arm_cpu(tmp_path):
    host = Host(tmp_path, dynamic(), f"{ARM} -mcpu=neoverse-n1", "aarch64-linux-gnu-gcc")
    host.assert_right(*qemu_arm("-cpu", "neoverse-n1"))
    host.assert_refused("dotprod", *qemu_arm("-cpu", "cortex-a53"))


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize("cpu", ["neoverse-n1", "cortex-a53"])
@pytest.mark.parametrize("case", [integer_product, low_bit_product])
def test_arm_integer_products(tmp_path, cpu, case):
    host = Host(tmp_path, case(), f"{ARM} -mcpu={cpu}", "aarch64-linux-gnu-gcc")
    assert ("sdot" in host.lib.get_source()) == (cpu == "neoverse-n1")
    host.assert_right(*qemu_arm("-cpu", cpu))


@on_x86
@pytest.mark.slow
def test_arm_matrix_instructions_for_bytes(tmp_path):
    host = Host(tmp_path, byte_products(), f"{ARM} -mcpu=neoverse-v1", "aarch64-linux-gnu-gcc")
    assert all(f"neon.{x}" in host.lib.get_source() for x in ("smmla", "usmmla", "sdot", "usdot"))
    host.assert_right(*qemu_arm("-cpu", "max"), tolerance=0)


@on_x86
@pytest.mark.slow
@pytest.mark.parametrize(("case", "tolerance"), [(exact_products, 0), (attention, 1e-2)])
def test_arm_bfloat16(tmp_path, case, tolerance):
    target = f"{ARM} -mcpu=neoverse-v1 -precision=bfloat16"
    host = Host(tmp_path, case(), target, "aarch64-linux-gnu-gcc")
    assert "bfmmla" in host.lib.get_source()
    assert "bfdot" in host.lib.get_source() or case is attention
    host.assert_right(*qemu_arm("-cpu", "max"), tolerance=tolerance)
    host.assert_refused("bf16", *qemu_arm("-cpu", "neoverse-n1"))


@on_x86
@pytest.mark.slow
def test_an_older_x86_cpu(tmp_path):
    qemu = require_tool("qemu-x86_64")
    host = Host(tmp_path, dynamic(), "llvm -mcpu=x86-64-v3")
    host.assert_right(qemu, "-cpu", "Haswell")
    host.assert_refused("avx2", qemu, "-cpu", "Nehalem")


@on_x86
@pytest.mark.slow
def test_the_choice_among_x86_levels(tmp_path):
    qemu = require_tool("qemu-x86_64")  # It has no AVX-512.
    host = Host(tmp_path, classifier(), X86_LEVELS)
    assert host.assert_right() == host.lib.target
    for cpu, level in {"Nehalem": 2, "SandyBridge": 2, "Haswell": 3, "Haswell,-fma": 2}.items():
        assert host.assert_right(qemu, "-cpu", cpu) == f"llvm -mcpu=x86-64-v{level}"
    host.assert_refused("x86-64-v2' and needs CPU features", qemu, "-cpu", "core2duo")


@on_x86
@pytest.mark.slow
def test_the_choice_among_arm_levels(tmp_path):
    target = f"{ARM} -mcpu=generic,neoverse-v1"
    host = Host(tmp_path, integer_product(), target, "aarch64-linux-gnu-gcc")
    assert ["sdot" in x.artifact.source for x in host.lib.artifact.levels.each] == [1, 1, 0]
    for cpu, level in {
        "cortex-a53": "generic",
        "neoverse-n1": "generic -mattr=+dotprod",
        "max": "neoverse-v1",
    }.items():
        assert host.assert_right(*qemu_arm("-cpu", cpu)) == f"{ARM} -mcpu={level}"
