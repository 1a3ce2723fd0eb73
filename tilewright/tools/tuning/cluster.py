"""Workers on the nodes of an existing Ray cluster, one on each node that matches the target."""

import importlib
import os
import socket
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import Any

from tilewright.compiler.tuning_log import identity, warn
from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.target import parse_target
from tilewright.tools.tuning.bench import Setup
from tilewright.tools.tuning.crew import Failure, Job, LocalWorker

_PATIENCE = 120
"""Seconds for an actor to get its node and start, and for a result to come back."""


class _Node:
    """An actor holds all of its node's CPUs, so Ray runs nothing beside a measurement."""

    def __init__(self, ray: Any, node: dict[str, Any], setup: Setup, gpu: bool) -> None:
        self._ray, self._node, self._setup, self._gpu = ray, node, setup, gpu
        self._actor: Any = None
        self._closed = False
        self.name = f"{node['NodeManagerAddress']} ({node['NodeID'][:8]})"

    def run(self, job: Job) -> Any:
        """Runs a job. If the actor dies, the job is tried once more on a new actor."""
        problem: object = "it was closed"
        for _ in range(2):
            if self._closed:
                break
            try:
                self._actor = self._actor or self._start()
                return self._ray.get(self._actor.run.remote(job), timeout=job.timeout + _PATIENCE)
            except self._ray.exceptions.RayError as error:
                problem = str(getattr(error, "cause", error)).strip().partition("\n")[0]
                self._kill()
        raise Error(f"lost the Ray node {self.name}: {problem}")

    def close(self) -> None:
        self._closed = True
        self._kill()

    def _kill(self) -> None:
        if actor := self._actor:
            self._actor = None
            self._ray.kill(actor)

    def _start(self) -> Any:
        strategies = importlib.import_module("ray.util.scheduling_strategies")
        actors = self._ray.remote(LocalWorker).options(
            num_cpus=self._node["Resources"]["CPU"],
            num_gpus=self._node["Resources"].get("GPU", 0) if self._gpu else 0,
            scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(
                self._node["NodeID"], soft=False
            ),
        )
        shared = {x: os.environ[x] for x in ["TILEWRIGHT_NUM_THREADS"] if x in os.environ}
        return actors.remote(self._setup, **shared)


def _connect(ray: Any, address: str) -> None:
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if address != "auto" and not (host and port.isdecimal()):
        raise Error(f"cannot read the Ray address {address!r}; write HOST:PORT, or auto")
    try:
        if address != "auto":  # Ray itself would keep trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (OSError, OverflowError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise Error(
            f"cannot reach a Ray cluster at {address}: {error}; start one with `ray start --head`"
        ) from None


def _mismatch(node: _Node, wanted: dict[str, Any]) -> str:
    try:
        found = node.run(Job("identity", (), 0.5 * _PATIENCE))
    except Error as error:
        return str(error)
    if isinstance(found, Failure):
        return found.reason
    return "; ".join(f"{x} {found.get(x)}, not {y}" for x, y in wanted.items() if found.get(x) != y)


@contextmanager
def ray_workers(address: str, setup: Setup) -> Generator[list[_Node]]:
    """Yields a worker for each matching node. An existing Ray connection is used and left open."""
    ray = import_extra("ray", "ray", "tuning on a cluster needs Ray")
    target = parse_target(setup.target)
    with ExitStack() as stack:
        if not ray.is_initialized():
            _connect(ray, address)
            stack.callback(ray.shutdown)
        needs = ["CPU", "GPU"] if target.gpu else ["CPU"]
        listed = (x for x in ray.nodes() if x["Alive"] and all(map(x["Resources"].get, needs)))
        nodes = [_Node(ray, x, setup, bool(target.gpu)) for x in listed]
        for node in nodes:
            stack.callback(node.close)
        with ThreadPoolExecutor(len(nodes) or 1) as threads:
            reasons = list(threads.map(_mismatch, nodes, [identity(target)] * len(nodes)))
        unfit = {node: f"{node.name}: {reason}" for node, reason in zip(nodes, reasons) if reason}
        if len(unfit) == len(nodes):
            found = "\n".join(unfit.values()) or f"none has the resources {' and '.join(needs)}"
            raise Error(
                f"no node of the Ray cluster matches the target {setup.target!r}; name the nodes' "
                f"machine in the target\n{found}"
            )
        for node, reason in unfit.items():
            warn(f"left out the Ray node {reason}")
            node.close()
        yield [node for node in nodes if node not in unfit]
