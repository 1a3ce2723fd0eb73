import os
import signal
import threading

import pytest

from tilewright.tools.tuning.bench import Setup
from tilewright.tools.tuning.crew import Failure, Job, LocalWorker

IDENTITY = Job("identity", (), 300)


@pytest.mark.slow
def test_a_worker_that_hangs_or_crashes_is_replaced():
    worker = LocalWorker(Setup("llvm -num-cores=5", 3))
    try:
        assert worker.run(IDENTITY)["cores"] == 5
        os.kill((hung := worker._running[1]).pid, signal.SIGSTOP)
        assert worker.run(Job("identity", (), 0.1)) == Failure("it took over 0.1 s")
        assert hung.returncode == -signal.SIGKILL

        assert worker.run(IDENTITY)["cores"] == 5
        os.kill(pid := worker._running[1].pid, signal.SIGSTOP)
        threading.Timer(0.1, os.kill, [pid, signal.SIGKILL]).start()
        assert worker.run(IDENTITY) == Failure("its worker died: Killed")
        assert worker.run(IDENTITY)["cores"] == 5
    finally:
        worker.close()
