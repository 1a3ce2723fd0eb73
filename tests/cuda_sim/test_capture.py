"""Stream capture follows the rules in cuda.h."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytestmark = pytest.mark.cuda

GLOBAL, THREAD_LOCAL, RELAXED = range(3)
NON_BLOCKING = 1


@pytest.fixture
def api(cuda):
    from cuda.bindings import driver

    return driver


def status(returned):
    return returned[0].name.removeprefix("CUDA_").removeprefix("ERROR_")


def begin(api, stream, mode=GLOBAL):
    return status(api.cuStreamBeginCapture(stream, api.CUstreamCaptureMode(mode)))


def test_a_graph_runs_only_when_launched_and_sees_new_data(cuda, api):
    stream, source, target = cuda.Stream(), cuda.mem_alloc(4), cuda.to_device(np.zeros(1, np.int32))
    begin(api, stream.handle)
    cuda.memcpy_dtod_async(target, source, 4, stream)
    _, graph = api.cuStreamEndCapture(stream.handle)
    _, executable = api.cuGraphInstantiate(graph, 0)
    api.cuGraphDestroy(graph)
    assert cuda.from_device(target, 1, np.int32) == 0
    for value in (3, 4):
        cuda.memset_d32(source, value, 1)
        api.cuGraphLaunch(executable, stream.handle)
        assert cuda.from_device(target, 1, np.int32) == value


def test_a_graph_that_outlives_its_memory_faults(cuda, api, simulator):
    stream, memory = cuda.Stream(), cuda.mem_alloc(4)
    begin(api, stream.handle)
    cuda.memset_d32_async(memory, 1, 1, stream)
    _, executable = api.cuGraphInstantiate(api.cuStreamEndCapture(stream.handle)[1], 0)
    memory.free()
    api.cuGraphLaunch(executable, stream.handle)
    assert "freed" in simulator.take_fault()


def query_captured_event(api, stream, memory):
    _, event = api.cuEventCreate(0)
    api.cuEventRecord(event, stream)
    return api.cuEventQuery(event)


CALLS = {
    "allocate": lambda api, stream, memory: api.cuMemAlloc(4),
    "wait for the stream": lambda api, stream, memory: api.cuStreamSynchronize(stream),
    "wait for the context": lambda api, stream, memory: api.cuCtxSynchronize(),
    "use the legacy stream": lambda api, stream, memory: api.cuMemsetD8(memory, 0, 4),
    "query an event": query_captured_event,
}


@pytest.mark.parametrize(
    ("call", "mode", "flags", "want"),
    [
        ("allocate", GLOBAL, 0, "STREAM_CAPTURE_UNSUPPORTED"),
        ("allocate", THREAD_LOCAL, 0, "STREAM_CAPTURE_UNSUPPORTED"),
        ("allocate", RELAXED, 0, "SUCCESS"),
        ("wait for the stream", RELAXED, 0, "STREAM_CAPTURE_UNSUPPORTED"),
        ("wait for the context", RELAXED, 0, "STREAM_CAPTURE_UNSUPPORTED"),
        ("use the legacy stream", RELAXED, 0, "STREAM_CAPTURE_IMPLICIT"),
        ("use the legacy stream", RELAXED, NON_BLOCKING, "SUCCESS"),
        ("query an event", RELAXED, 0, "CAPTURED_EVENT"),
    ],
)
def test_a_forbidden_call_invalidates_the_capture(cuda, api, call, mode, flags, want):
    stream, memory = cuda.Stream(flags), cuda.mem_alloc(4)
    begin(api, stream.handle, mode)
    got = status(CALLS[call](api, stream.handle, int(memory)))
    ended = status(api.cuStreamEndCapture(stream.handle))
    assert got == want
    assert ended == ("SUCCESS" if want == "SUCCESS" else "STREAM_CAPTURE_INVALIDATED")


def test_where_a_capture_can_begin_and_end(cuda, api):
    stream = cuda.Stream()
    assert begin(api, 0) == "STREAM_CAPTURE_UNSUPPORTED"
    assert status(api.cuStreamEndCapture(stream.handle)) == "ILLEGAL_STATE"
    assert [begin(api, stream.handle), begin(api, stream.handle)] == ["SUCCESS", "ILLEGAL_STATE"]
    with ThreadPoolExecutor(1) as other:
        elsewhere = status(other.submit(api.cuStreamEndCapture, stream.handle).result())
    assert status(api.cuStreamEndCapture(stream.handle)) == "SUCCESS"
    assert elsewhere == "STREAM_CAPTURE_WRONG_THREAD"


@pytest.mark.parametrize(
    ("mode", "want"), [(GLOBAL, "STREAM_CAPTURE_UNSUPPORTED"), (THREAD_LOCAL, "SUCCESS")]
)
def test_only_a_global_capture_restricts_other_threads(cuda, api, mode, want):
    stream, (_, context) = cuda.Stream(), api.cuCtxGetCurrent()
    begin(api, stream.handle, mode)
    with ThreadPoolExecutor(1, initializer=api.cuCtxSetCurrent, initargs=(context,)) as other:
        got = status(other.submit(api.cuMemAlloc, 4).result())
    api.cuStreamEndCapture(stream.handle)
    assert got == want


@pytest.mark.parametrize(("join", "want"), [(True, "SUCCESS"), (False, "STREAM_CAPTURE_UNJOINED")])
def test_a_fork_must_be_joined(cuda, api, join, want):
    origin, fork, memory = cuda.Stream(), cuda.Stream(), cuda.mem_alloc(4)
    begin(api, origin.handle)
    fork.wait_for_event(cuda.Event().record(origin))
    cuda.memset_d32_async(memory, 1, 1, fork)
    if join:
        origin.wait_for_event(cuda.Event().record(fork))
    assert status(api.cuStreamEndCapture(origin.handle)) == want
