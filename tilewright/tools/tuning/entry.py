"""`tw.tune`"""

import os
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from numbers import Integral
from typing import Any, TypeAlias, cast

import numpy as np

from tilewright.compiler import driver, tuning_log
from tilewright.compiler.torch_export import onnx_if_pytorch
from tilewright.compiler.tuning_log import Config
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.arguments import finite, flag, text
from tilewright.runtime.detach import detach_params
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.program.program import TensorInfo
from tilewright.runtime.rpc.session import Session
from tilewright.target import parse_target, require_one_level
from tilewright.tools.random_inputs import random_inputs
from tilewright.tools.tuning.bench import Setup
from tilewright.tools.tuning.cluster import ray_workers
from tilewright.tools.tuning.crew import Crew, LocalWorker
from tilewright.tools.tuning.results import TuningResult
from tilewright.tools.tuning.tasks import survey
from tilewright.tools.tuning.tuner import Progress, Subject, Tuner

Inputs: TypeAlias = Mapping[str, Array] | Callable[[Sequence[TensorInfo]], Mapping[str, Array]]
_LONGEST_TIMEOUT = 86400


def tune(
    model: object,
    log: str | os.PathLike[str],
    budget: float = 300,
    target: str | None = None,
    input_shapes: Mapping[str, Sequence[int | str | None]] | None = None,
    opt_level: int = 3,
    *,
    keep_params_as_input: bool = False,
    inputs: Inputs | None = None,
    dims: Mapping[str, int] | None = None,
    remote: Session | None = None,
    ray: str | None = None,
    timeout: float = 60,
    progress: Progress | None = None,
    start: Mapping[str, Config] | None = None,
) -> TuningResult:
    """Search a model's schedules for about `budget` seconds, and append what is found to `log`.

    `model`, `target`, `input_shapes`, `opt_level` and `keep_params_as_input` are as for
    `tw.compile`, and must be those of the compile that will use the log. The model runs on
    `inputs`, or on random ones whose open dimensions `dims` sizes. It runs here, on the server of
    the session `remote`, or on the Ray cluster at the address `ray`. A candidate gets `timeout`
    seconds. `start` maps kernels' keys to choices that replace the cost model's as the baseline.
    """
    started, path = time.monotonic(), as_path(log)
    budget, timeout = finite(budget, "budget"), min(finite(timeout, "timeout"), _LONGEST_TIMEOUT)
    if budget <= 0 or timeout <= 0:
        raise Error(f"the budget is {budget:g} s and the time-out {timeout:g}; both must be over 0")
    if not isinstance(cast(object, remote), Session | None):
        raise Error("remote must be a session, as tw.rpc.connect gives")
    if not (progress is None or callable(cast(object, progress))):
        raise Error("progress must be a function of the share that is done and a text")
    if not isinstance(cast(object, start), Mapping | None):
        raise Error("start must map kernels' keys to choices, as in a KernelResult")
    if remote and ray is not None:
        raise Error("tuning runs on a server or on a Ray cluster; name only one")
    if inputs is not None and dims:
        raise Error("dims sizes random inputs; leave it out when inputs are given")
    report = progress or _silent
    machine = parse_target(str((remote.target if remote else "llvm") if target is None else target))
    require_one_level(machine, "tuning")
    shapes, opt_level = driver.checked_shapes(input_shapes), driver.checked_level(opt_level)
    model, starts = onnx_if_pytorch(driver.read_if_ir(model)), dict(start or {})
    keep = flag(keep_params_as_input, "keep_params_as_input")

    def records(winners: Mapping[str, Config]) -> dict[str, list[Config]]:
        return {key: [config] for key, config in {**starts, **winners}.items()}

    def compile(winners: Mapping[str, Config]) -> Artifact:
        return survey(model, machine, shapes, opt_level, records(winners), keep).artifact

    report(0, "compiling the model")
    found = survey(model, machine, shapes, opt_level, records({}), keep)
    lib = Module.from_artifact(found.artifact)
    params = detach_params(lib)[1]["main"] if keep else []
    declared = lib.inputs[: len(lib.inputs) - len(params)]
    feeds = {x.name: param.numpy() for x, param in zip(lib.inputs[len(declared) :], params)}
    feeds |= _feeds(declared, inputs, dims)
    tuning_log.append(path, [])  # It has to be writable, and to exist even if it stays empty.
    setup = Setup(machine.text, opt_level, remote and remote.reconnect)
    with ExitStack() as stack:
        if ray is None:
            crew = Crew([LocalWorker(setup)])
        else:
            report(0, "joining the cluster")
            crew = Crew(stack.enter_context(ray_workers(text(ray, "ray"), setup)))
        stack.callback(crew.close)
        sizes = _sizes(declared, feeds)
        subject = Subject(machine, found.tasks, found.artifact, compile, feeds, sizes)
        return Tuner(subject, crew, path, budget, timeout, report, started).run()


def _silent(done: float, text: str) -> None:
    pass


def _feeds(declared: Sequence[TensorInfo], inputs: Any, dims: Any) -> dict[str, Array]:
    if inputs is None:
        sizes = cast(Mapping[str, Any], {} if dims is None else dims)
        if not isinstance(cast(object, sizes), Mapping) or not all(
            isinstance(size, Integral) and int(size) >= 0 for size in sizes.values()
        ):
            raise Error("dims must map open dimensions to sizes, as in {'sequence': 128}")
        return random_inputs(declared, {}, {name: int(x) for name, x in sizes.items()}, 0)
    given: Any = inputs(declared) if callable(inputs) else inputs
    if not isinstance(given, Mapping):
        raise Error("inputs must map the model's input names to arrays")
    return {name: np.asarray(x) for name, x in cast(Mapping[str, Any], given).items()}


def _sizes(declared: Sequence[TensorInfo], feeds: Mapping[str, Array]) -> dict[str, int]:
    """The open dimensions' sizes in `feeds`. The model's first run reports any that disagree."""
    shapes = (zip(x.shape, feeds[x.name].shape) for x in declared if x.name in feeds)
    return {dim: size for shape in shapes for dim, size in shape if isinstance(dim, str)}
