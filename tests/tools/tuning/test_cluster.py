import importlib.util
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.conftest import require_module
from tilewright.compiler import tuning_log

ROOT = Path(__file__).parents[3]


def loopback_only(home: Path) -> dict[str, str]:
    """By default Ray finds its address by routing to a public one. And even with statistics off,
    its head asks three clouds' metadata services who it is, unless this file tells it."""
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    inherited = {name: x for name, x in os.environ.items() if not name.startswith("RAY_")}
    return inherited | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "RAY_USAGE_STATS_ENABLED": "0",
        # It reports that statistics are off, too. This is no URL, so nothing is sent.
        "RAY_USAGE_STATS_REPORT_URL": "nowhere",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path]),
        "TILEWRIGHT_NUM_THREADS": "1",
    }


@pytest.mark.slow
def test_two_nodes_of_which_one_is_killed(tmp_path):
    if importlib.util.find_spec("ray") is None:  # Importing it here would outlast this test.
        require_module("ray")
    other = "x86_64" if platform.machine() == "aarch64" else "aarch64"
    # The paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True) as home:
        printed = subprocess.check_output(
            [
                sys.executable,
                "-m",
                "tests.tools.tuning.on_ray",
                tmp_path / "log",
                f"{other}-linux-gnu",
            ],
            env=loopback_only(Path(home)),
            cwd=ROOT,
            timeout=900,
        )
    facts = json.loads(next(x for x in printed.splitlines() if x.startswith(b'{"trials"')))
    assert facts["events"][:2] == ["actor", "node"]
    assert "no node of the Ray cluster matches" in facts["events"][2]
    assert facts["trials"]["second"] == 2
    assert facts["trials"]["head"] > 6
    assert facts["failures"] == 0
    timed = [x for x in tuning_log.read(tmp_path / "log") if x.status == "timed"]
    assert len({(x.kernel, str(x.choices)) for x in timed}) == len(timed) >= 6
