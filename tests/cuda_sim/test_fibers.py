"""The register switch for AArch64, which no other test reaches on an x86-64 machine."""

import subprocess

from tests.conftest import require_tool
from tests.cuda_sim.folders import HERE


def test_aarch64_registers_survive_a_switch(tmp_path):
    compiler, emulator = require_tool("aarch64-linux-gnu-gcc"), require_tool("qemu-aarch64")
    program = tmp_path / "check"
    subprocess.run([compiler, "-O2", "-static", HERE / "fibers_check.c", "-o", program], check=True)
    assert subprocess.check_output([emulator, program], timeout=60) == b"1 1\n"
