"""A server on loopback: what a call through it costs, and how it bears many clients."""

import multiprocessing
import time
from collections.abc import Iterator
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.deployment import EXPORTED, libraries
from benchmarks.engines import Engine, Run, import_tilewright
from benchmarks.measure import Options, error, side_by_side
from benchmarks.report import Row
from benchmarks.session import start, status_megabytes
from benchmarks.zoo import Array, Feeds, Model, Shapes

_CLIENTS, _STAGES, _WIDTH = 8, 10, 256


def _load_remotely(path: Path, threads: int, shapes: Shapes | None, executor: bool) -> Run:
    tw = import_tilewright(threads)
    server = tw.rpc.Server("127.0.0.1")
    remote = tw.rpc.connect(server.host, server.port, server.token)
    lib = remote.load_module(remote.upload(path))
    if not executor:
        return lib.run
    graph, outputs = tw.GraphModule(lib["default"](remote.cpu())), range(len(lib.outputs))

    def run(feeds: Feeds) -> list[Array]:
        graph.run(**feeds)
        return [graph.get_output(index).numpy() for index in outputs]

    return run


_REMOTE = (
    Engine("tilewright", "lib.run", _load_remotely, (), options={"executor": False}),
    Engine("tilewright", "GraphModule", _load_remotely, (), options={"executor": True}),
)


def rpc(model: Model, options: Options) -> Iterator[Row]:
    """A call over loopback RPC, inputs and outputs included, against the same in process."""
    with libraries(model, options) as (path, _), start(EXPORTED, path, options.threads) as local:
        for engine in _REMOTE:
            with start(engine, path, options.threads) as remote:
                for workload in model.workloads:
                    row = {"workload": workload.name, "call": engine.setting}
                    yield row | side_by_side({"remote": remote, "local": local}, workload, options)


def _client(pipe: Connection, port: int, token: str, library: Path, seed: int) -> None:
    """Makes as many calls as it is told to, and answers with their errors."""
    tw = import_tilewright(1)
    remote = tw.rpc.connect("127.0.0.1", port, token)
    lib, random = remote.load_module(remote.upload(library)), np.random.default_rng(seed)
    main = tw.VirtualMachine(lib)["main"]
    # Each client has weights of its own, so another's answer would be a wrong one.
    weights = random.standard_normal((_WIDTH, _WIDTH), np.float32)
    there = tw.tensor(weights, remote.cpu())
    while True:
        errors: list[float] = []
        for call in range(pipe.recv()):
            x = random.standard_normal((random.integers(1, 65), _WIDTH), np.float32)
            if call % 2:
                got = lib.run({"x": x, "w": there})
            else:
                got = [y.numpy() for y in main(tw.tensor(x, remote.cpu()), there)]
            errors.append(error(got, [np.einsum("ik,kj->ij", x, weights, dtype=np.float64)]))
            if call == 0:
                pipe.send("begun")
        pipe.send(errors)


def rpc_clients(options: Options) -> Iterator[Row]:
    """Eight clients at once, one of them killed halfway: wrong answers, and the server's memory."""
    import onnx.parser

    tw, spawn = import_tilewright(1), multiprocessing.get_context("spawn")
    text = f"""<ir_version: 8, opset_import: ["": 17]>
        product (float[n, {_WIDTH}] x, float[{_WIDTH}, {_WIDTH}] w) => (float[n, {_WIDTH}] y)
        {{ y = MatMul(x, w) }}"""
    with TemporaryDirectory() as folder, tw.rpc.Server() as server, ExitStack() as stack:
        library = Path(folder, "product.tar")
        tw.compile(onnx.parser.parse_model(text)).export_library(library)
        clients = []
        for seed in range(_CLIENTS):
            ours, theirs = spawn.Pipe()
            arguments = (theirs, server.port, server.token, library, seed)
            (process := spawn.Process(target=_client, args=arguments)).start()
            theirs.close()
            stack.callback(process.kill)
            clients.append((process, ours))
        step = -(-options.calls // _STAGES)
        for stage in range(_STAGES):
            doomed = clients.pop() if stage == _STAGES // 2 else None
            for _, pipe in clients:
                pipe.send(step)
            if doomed:
                doomed[1].send(2**60)
                doomed[1].recv()
                doomed[0].kill()
            errors = [each for _, pipe in clients for each in (pipe.recv(), pipe.recv())[1]]
            workers = _workers(server.pid, len(clients))
            yield {
                "calls_each": (stage + 1) * step,
                "clients": len(clients),
                "wrong": sum(not each <= 1e-4 for each in errors),
                "error": max(errors),
                "server_MB": status_megabytes("VmRSS", server.pid),
                "workers": len(workers),
                "largest_worker_MB": max(status_megabytes("VmRSS", pid) for pid in workers),
            }


def _workers(server: int, expected: int) -> list[int]:
    """The server's children, after it has had some time to notice that a client is gone."""
    deadline = time.monotonic() + 10
    while True:
        children = [int(x.name) for x in Path("/proc").glob("[0-9]*") if _parent(x) == server]
        if len(children) <= expected or time.monotonic() > deadline:
            return children
        time.sleep(0.05)


def _parent(process: Path) -> int | None:
    try:
        return int((process / "stat").read_text().rpartition(")")[2].split()[1])
    except OSError:
        return None
