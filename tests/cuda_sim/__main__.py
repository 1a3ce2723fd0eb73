"""Run a command with the simulated GPU: `python -m tests.cuda_sim COMMAND...`."""

import os
import sys
from pathlib import Path

from tests.cuda_sim.build_driver import driver_folder
from tests.cuda_sim.environment import search_paths
from tests.cuda_sim.folders import cache_folder


def main(command: list[str]) -> None:
    if not command:
        sys.exit('Name a command, as in: make cuda-sim CMD="python my_script.py"')
    environment = {
        # The usual cache may hold cubins whose source was never recorded.
        "TILEWRIGHT_CACHE_DIR": str(cache_folder() / "models"),
        **os.environ,
        **search_paths(driver_folder()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()]),
    }
    try:
        os.execvpe(command[0], command, environment)
    except OSError as error:
        sys.exit(f"Cannot run {command[0]}: {error.strerror}")


if __name__ == "__main__":
    main(sys.argv[1:])
