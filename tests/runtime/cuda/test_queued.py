"""Runs that queue on the caller's stream. The simulator runs work only when something waits."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, make_model, node, normal
from tests.runtime import samples
from tests.runtime.cuda.test_executor import placed
from tilewright.runtime.cuda.torch_calls import call_on_gpu
from tilewright.runtime.tensors.cuda.driver import bindings, checked, open_gpu

pytestmark = pytest.mark.cuda

GPU = tw.cuda()
A, B = normal(3, 4, seed=1), normal(3, 4, seed=2)
EYE = np.eye(5, dtype="f")
WAITS = {"cuStreamSynchronize", "cuCtxSynchronize", "cuEventSynchronize", "cuMemFree"}


def fresh(lib: tw.Module) -> tw.Module:
    """The same code, with no memory on the GPU yet."""
    return tw.Module(lib.artifact, lib.code)


def empty(shape, dtype: str) -> tw.Tensor:
    return tw.empty(shape, dtype, GPU)


def giving(*tensors: tw.Tensor):
    """An `empty` that makes no driver call."""
    remaining = iter(tensors)
    return lambda *_: next(remaining)


def call(name: str, *arguments):
    with open_gpu(0):
        return checked(name, getattr(bindings(), name)(*arguments))


@pytest.fixture
def new_stream():
    """Non-blocking streams, which nothing waits for by default."""
    streams = []
    yield lambda: streams.append(int(call("cuStreamCreate", 1))) or streams[-1]
    for stream in streams:
        call("cuStreamDestroy", stream)


@contextlib.contextmanager
def captured(stream: int):
    """Under the strictest rules, as by `torch.cuda.graph`. Yields a function that replays."""
    graphs = []
    gc.collect()
    call("cuStreamBeginCapture", stream, bindings().CUstreamCaptureMode(0))
    try:
        yield lambda: (call("cuGraphLaunch", graphs[0], stream), call("cuCtxSynchronize"))
    finally:
        graph = call("cuStreamEndCapture", stream)
    graphs.append(call("cuGraphInstantiate", graph, 0))


def test_a_warm_call_waits_for_nothing_and_allocates_nothing(simulator, new_stream) -> None:
    lib, stream = fresh(samples.lookup("cuda")), new_stream()
    ids, rows = tw.tensor([4, 1], GPU), empty((2, 5), "float32")
    for _ in range(2):
        lib.enqueue({"ids": ids}, stream, giving(rows))
    lib.synchronize()
    rows.copyfrom(np.zeros((2, 5), "f"))
    gc.collect()
    simulator.take_calls()
    assert lib.enqueue({"ids": ids}, stream, giving(rows)) == [rows]
    calls = simulator.take_calls()
    assert calls.count("cuGraphLaunch") == 1
    assert not {*WAITS, "cuMemAlloc", "cuLaunchKernel"} & set(calls)
    assert not rows.numpy().any()
    call("cuStreamSynchronize", stream)
    assert_close([rows.numpy()], [EYE[[4, 1]]])


def test_a_run_follows_the_streams_earlier_work(new_stream) -> None:
    lib, stream = samples.arithmetic("cuda"), new_stream()
    total, _ = lib.enqueue({"a": A, "b": placed(B, 4)}, stream, empty)
    outputs = lib.enqueue({"a": total, "b": B}, stream, giving(placed(A, 4), placed(A)))
    lib.synchronize()
    assert_close([x.numpy() for x in outputs], [A + 2 * B, (A + B) * B])


def test_a_producer_is_told_the_callers_stream(new_stream) -> None:
    lib, tensor, told = samples.arithmetic("cuda"), tw.tensor(A, GPU), []
    producer = SimpleNamespace(
        __dlpack__=lambda stream, **_: told.append(stream) or tensor.__dlpack__(),
        __dlpack_device__=tensor.__dlpack_device__,
    )
    for stream in (own := new_stream(), 0):
        lib.enqueue({"a": producer, "b": tensor}, stream, empty)
    lib.synchronize()
    assert told == [own, 1]  # DLPack's number for the default stream.


def test_streams_share_memory_only_when_the_first_has_finished(simulator, new_stream) -> None:
    lib, ids = fresh(samples.lookup("cuda")), tw.tensor([1], GPU)
    rows, counts = empty((1, 5), "float32"), []
    for wait in (False, True, False):
        simulator.take_calls()
        lib.enqueue({"ids": ids}, new_stream(), giving(rows))
        counts.append(simulator.take_calls().count("cuEventCreate"))
        if wait:
            lib.synchronize()
    lib.synchronize()
    assert counts == [1, 1, 0]


def test_threads_queue_at_once(new_stream) -> None:
    lib, streams = fresh(samples.arithmetic("cuda")), [new_stream() for _ in range(2)]

    def work(seed: int) -> None:
        for rows in range(1, 12):
            a = normal(rows, 4, seed=seed)
            outputs = lib.enqueue({"a": a, "b": a}, stream := streams[seed % 2], empty)
            call("cuStreamSynchronize", stream)
            assert_close([x.numpy() for x in outputs], [a + a, a * a])

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))


@pytest.mark.parametrize("by", ["synchronize", "enqueue"])
def test_a_bad_index_is_reported_once_after_the_run(new_stream, by: str) -> None:
    lib, stream = fresh(samples.lookup("cuda")), new_stream()
    lib.enqueue({"ids": [0, 7]}, stream, empty)
    call("cuStreamSynchronize", stream)
    with pytest.raises(tw.Error, match=r"queued earlier failed: .*index 7 is out of range"):
        lib.synchronize() if by == "synchronize" else lib.enqueue({"ids": [0]}, stream, empty)
    (rows,) = lib.enqueue({"ids": [2]}, stream, empty)
    lib.synchronize()
    assert_close([rows.numpy()], [EYE[[2]]])


def test_a_failure_that_no_call_raised_is_a_warning_when_the_module_goes(new_stream) -> None:
    def run_and_drop() -> None:
        fresh(samples.lookup("cuda")).enqueue({"ids": [0, 7]}, new_stream(), empty)
        gc.collect()

    with pytest.warns(RuntimeWarning, match="index 7 is out of range"):
        run_and_drop()


def test_synchronize_finds_a_failure_while_another_thread_is_queuing(simulator, new_stream) -> None:
    lib, stream = fresh(samples.lookup("cuda")), new_stream()
    ids, rows, inside = tw.tensor([7], GPU), empty((1, 5), "float32"), threading.Event()
    good, done = tw.tensor([0], GPU), threading.Event()

    def slowly(*_: object) -> tw.Tensor:
        inside.set()
        done.wait(0.3)
        return rows

    gc.collect()  # Freeing memory later would run the work too early.
    lib.enqueue({"ids": ids}, stream, giving(rows))
    with ThreadPoolExecutor(1) as other:
        queued = other.submit(lib.enqueue, {"ids": good}, stream, slowly)
        assert inside.wait(60)
        with pytest.raises(tw.Error, match="index 7 is out of range"):
            lib.synchronize()
        done.set()
        queued.result()
    lib.synchronize()


def test_our_own_allocator_does_not_end_a_capture(new_stream) -> None:
    lib, stream, a = fresh(samples.arithmetic("cuda")), new_stream(), normal(37, 4)
    x = tw.tensor(a, GPU)
    seen = [empty(a.shape, "float32") for _ in range(16)]
    assert all(tensor.__cuda_array_interface__ for tensor in seen)
    del seen  # The pool would wait for the whole GPU before it used these again.
    with captured(stream) as replay:
        outputs = lib.enqueue({"a": x, "b": x}, stream, empty)
    replay()
    assert_close([y.numpy() for y in outputs], [a + a, a * a])


def test_a_size_that_depends_on_the_data(new_stream) -> None:
    lib = samples.nonzero("cuda")
    where, negated = lib.enqueue({"x": [0, 1, 0, 2]}, new_stream(), empty)
    lib.synchronize()
    assert (where.numpy().tolist(), negated.numpy().tolist()) == ([[1, 3]], [0, -1, 0, -2])


def test_a_first_run_can_be_captured_and_outlives_later_ones(new_stream) -> None:
    lib, stream = tw.Module.from_artifact(samples.lookup("cuda").artifact), new_stream()
    ids, rows = placed(np.array([0, 0]), 8), empty((2, 5), "float32")
    more, more_rows = placed(np.full(99, 3), 8), empty((99, 5), "float32")
    with captured(stream) as replay:
        lib.enqueue({"ids": ids}, stream, giving(rows))
        lib.enqueue({"ids": more}, stream, giving(more_rows))
    lib.enqueue({"ids": np.zeros(1000, int)}, stream, empty)
    for chosen in ([4, 2], [1, 3]):
        ids.copyfrom(chosen)
        replay()
        assert_close([rows.numpy(), more_rows.numpy()], [EYE[chosen], EYE[[3] * 99]])
    ids.copyfrom([0, -6])
    replay()
    with pytest.raises(tw.Error, match="index -6 is out of range"):
        lib.synchronize()


def test_what_a_graph_could_not_replay_is_refused(new_stream) -> None:
    lib, stream, x = samples.nonzero("cuda"), new_stream(), tw.tensor(A[0], GPU)
    negated = empty((4,), "float32")
    with captured(stream):
        with pytest.raises(tw.Error, match=r"cannot be captured .* depends on the data"):
            lib.enqueue({"x": x}, stream, giving(negated))
        with pytest.raises(tw.Error, match=r"'x' is on cpu:0, .* move it to cuda:0"):
            lib.enqueue({"x": A[0]}, stream, giving(negated))


@pytest.mark.parametrize(
    ("target", "stream", "make", "message"),
    [
        ("llvm", 0, empty, "has no code that queues on a CUDA stream"),
        ("cuda", -1, empty, "no stream's handle"),
        ("cuda", None, empty, "a stream's handle"),
        ("cuda", 0, None, "pass a function"),
        ("cuda", 0, tw.empty, "must be on cuda:0"),
        ("cuda", 0, lambda _, dtype: empty((1, 4), dtype), r"returned a tensor of \[1, 4\]"),
        ("cuda", 0, lambda shape, _: empty(shape, "int8"), "must be float32"),
    ],
)
def test_mistakes_are_errors(target: str, stream, make, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        samples.arithmetic(target).enqueue({"a": A, "b": B}, stream, make)


class TorchTensor:
    """As much of PyTorch's as the backend uses. The real one needs CUDA's runtime API."""

    is_cuda, device = True, SimpleNamespace(index=0)

    def __init__(self, tensor: tw.Tensor) -> None:
        self.tensor, self.shape, self.dtype = tensor, tensor.shape, f"torch.{tensor.dtype}"
        self._start = tensor.__cuda_array_interface__["data"][0]

    def contiguous(self):
        return self

    def data_ptr(self) -> int:
        return self._start


def test_pytorchs_calls_use_its_stream_and_its_memory(simulator, new_stream) -> None:
    lib, stream = samples.arithmetic("cuda"), new_stream()
    a, b, *outputs = (TorchTensor(tw.tensor(x, GPU)) for x in (A, B, A, A))
    current = SimpleNamespace(cuda_stream=stream)
    cuda = SimpleNamespace(device=contextlib.nullcontext, current_stream=lambda _: current)
    spare = list(outputs)
    torch = SimpleNamespace(cuda=cuda, float32="", empty=lambda *_, **__: spare.pop(0))
    assert call_on_gpu(torch, lib.enqueue, ["a", "b"], [a, b]) == outputs
    assert_close([outputs[0].tensor.numpy()], [A])
    call("cuStreamSynchronize", stream)
    assert_close([x.tensor.numpy() for x in outputs], [A + B, A * B])


@pytest.mark.slow
def test_random_numbers_differ_between_queued_runs_and_cannot_be_captured(new_stream) -> None:
    model = make_model([node("RandomUniformLike", "x", "y")], {"x": A.shape})
    lib, stream, x = tw.compile(model, "cuda"), new_stream(), tw.tensor(A, GPU)
    drawn = [lib.enqueue({"x": x}, stream, empty)[0] for _ in range(4)]
    lib.synchronize()
    assert len({y.numpy().tobytes() for y in drawn}) == 4
    with captured(stream), pytest.raises(tw.Error, match="would draw the same random numbers"):
        lib.enqueue({"x": x}, stream, giving(drawn[0]))
