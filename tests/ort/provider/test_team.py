"""How a part shares its kernels among ONNX Runtime's threads."""

import subprocess
from pathlib import Path

from tests.conftest import require_tool
from tilewright.ort.provider.library import SOURCES
from tilewright.runtime import native


def test_a_thread_that_comes_late_still_helps_with_the_first_kernel(tmp_path):
    source, program = Path(__file__).with_name("late_threads.c"), tmp_path / "late_threads"
    flags = [f"-I{SOURCES}", f"-I{native.SOURCES}", *native.compiler_flags(with_sources=False)]
    subprocess.run([require_tool("cc"), "-std=gnu11", source, *flags, "-o", program], check=True)
    runs = subprocess.check_output(program, text=True).splitlines()
    assert [x.split() for x in runs] == [
        ["4", "2"],  # The size of the pool is not known yet.
        ["2", "2"],
        ["2", "1"],  # The second thread is busy, and is not expected for long.
        ["2", "2"],
        ["2", "2"],  # The second thread comes first, and still does not lead.
    ]
