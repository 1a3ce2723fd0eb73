"""Tunes on a new two-node Ray, loses an actor and then a node, and prints what each node did.

`test_cluster.py` runs this with the environment that keeps Ray on loopback.
"""

import contextlib
import json
import os
import signal
import sys
from collections import Counter

import ray
from ray.cluster_utils import Cluster

import tilewright as tw
from tests.tools.tuning.subjects import FEEDS, PRODUCTS
from tilewright.tools.tuning import cluster as module
from tilewright.tools.tuning.tuner import Tuner

# Counts for the accelerators, so that Ray does not look for them.
NODE = {"node_ip_address": "127.0.0.1", "num_cpus": 1, "num_gpus": 0, "resources": {"TPU": 0}}


def main(log):
    cluster, trials, events = Cluster(), Counter(), []
    try:
        cluster.add_node(include_dashboard=False, no_monitor=True, **NODE)
        # If it connected later, an older Ray might attach this process to the node that is removed.
        ray.init(cluster.address, log_to_driver=False, logging_level="ERROR")
        second = cluster.add_node(**NODE)

        def run(node, job, run=module._Node.run):
            name = "second" if second.node_id[:8] in node.name else "head"
            if name == "second" and job.method == "trial" and trials[name] in (1, 2):
                events.append("actor" if trials[name] == 1 else "node")
                if trials[name] == 1:
                    ray.kill(node._actor)
                else:
                    # An actor outlives its raylet for a while, which it would not a lost machine.
                    pid = ray.get(node._actor.__ray_call__.remote(lambda _: os.getpid()))
                    cluster.remove_node(second, allow_graceful=False)
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(pid, signal.SIGKILL)
            result = run(node, job)
            trials[name] += job.method == "trial"
            return result

        module._Node.run = run
        # The search goes on until the head has done some work alone, however slow this machine is.
        Tuner._spent = lambda _: trials["head"] / 9
        result = tw.tune(PRODUCTS, log, 1, inputs=FEEDS, ray=cluster.address, timeout=600)
        ray.shutdown()  # The next call makes its own connection.
        try:
            tw.tune(PRODUCTS, log, 1, "llvm -mtriple=" + sys.argv[2], ray=cluster.address)
        except tw.Error as error:
            events.append(str(error))
        print(json.dumps({"trials": trials, "events": events, "failures": result.failures}))
    finally:
        cluster.shutdown()


if __name__ == "__main__":
    main(sys.argv[1])
