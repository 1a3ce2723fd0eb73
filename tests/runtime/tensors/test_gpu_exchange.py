"""Tensors on a GPU, and sharing them with other libraries."""

import ctypes
import gc
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.models import assert_close, normal
from tests.runtime import samples
from tilewright import dtypes
from tilewright.runtime.tensors.cuda.driver import open_gpu

pytestmark = pytest.mark.cuda

GPU = tw.cuda()


def start(tensor: tw.Tensor) -> int:
    return tensor.__cuda_array_interface__["data"][0]


class Foreign:
    """Another library's tensor, which has only `__cuda_array_interface__`."""

    def __init__(self, tensor: tw.Tensor, **changes: object) -> None:
        self._tensor = tensor
        self.__cuda_array_interface__ = tensor.__cuda_array_interface__ | changes


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
@pytest.mark.parametrize("dtype", dtypes.ALL)
def test_every_type_goes_there_and_back(dtype: str, shape: tuple[int, ...]) -> None:
    array = np.asarray(abs(3 * normal(*shape))).astype(dtypes.to_numpy(dtype))
    tensor = tw.tensor(array, GPU)
    for same in (tensor, tw.from_dlpack(tensor.__dlpack__()), tensor.copyto(GPU)):
        assert (same.shape, same.dtype, same.device) == (shape, dtype, GPU)
        assert same.copyto(tw.cpu()).numpy().tobytes() == array.tobytes()


def test_any_host_layout_is_copied() -> None:
    source = np.arange(6, dtype=">f4").reshape(2, 3).T
    assert tw.tensor(source, "cuda").numpy().tolist() == source.tolist()


def test_an_overlapping_copy_reads_before_it_writes() -> None:
    whole = tw.tensor([1, 2, 3, 4], GPU)
    head = tw.from_dlpack(Foreign(whole, shape=(3,)))
    tw.from_dlpack(Foreign(whole, shape=(3,), data=(start(whole) + 8, False))).copyfrom(head)
    assert whole.numpy().tolist() == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "export", [Foreign, lambda t: t.__dlpack__(), lambda t: t.__dlpack__(max_version=(1, 0))]
)
def test_shared_memory_outlives_its_tensor(export) -> None:
    first = tw.tensor([1, 2], GPU)
    second = tw.from_dlpack(export(first))
    first.copyfrom([3, 4])
    del first
    gc.collect()
    tw.tensor([5, 6], GPU)
    assert second.numpy().tolist() == [3, 4]


def test_a_producer_is_let_go_with_the_tensor() -> None:
    producer = Foreign(tw.empty(3, device=GPU))
    alive, tensor = weakref.ref(producer), tw.from_dlpack(producer)
    del producer
    assert alive() is not None
    del tensor
    assert alive() is None


def test_dlpack_copies_only_when_asked() -> None:
    tensor = tw.tensor([1, 2], GPU)
    assert tensor.__dlpack_device__() == (2, 0)
    assert np.from_dlpack(tensor, device="cpu").tolist() == [1, 2]
    copy = tw.from_dlpack(tensor.__dlpack__(copy=True))
    tensor.copyfrom([3, 4])
    assert copy.numpy().tolist() == [1, 2]
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(1, 0), copy=False)


@pytest.mark.parametrize("protocol", ["dlpack", "interface"])
def test_work_pending_on_the_producers_stream_is_awaited(protocol: str) -> None:
    gpu, tensor = open_gpu(0), tw.tensor([0, 0], GPU)
    interface, capsule = tensor.__cuda_array_interface__, tensor.__dlpack__()

    def export(*, stream: int, max_version: object = None) -> object:
        assert stream == gpu.stream.handle
        gpu.stream.wait_for_event(gpu.api.Event().record(theirs))
        return capsule

    with gpu:
        theirs = gpu.api.Stream(1)  # Non-blocking, so nothing waits for it by default.
        gpu.api.memset_d8_async(interface["data"][0], 255, 16, theirs)
        if protocol == "dlpack":
            producer = SimpleNamespace(__dlpack__=export, __dlpack_device__=lambda: (2, 0))
        else:
            interface["stream"] = theirs.handle
            producer = SimpleNamespace(__cuda_array_interface__=interface)
        assert tw.from_dlpack(producer).numpy().tolist() == [-1, -1]


@pytest.mark.parametrize(
    ("options", "flags"), [({}, 0), ({"copy": True}, 2), ({"dl_device": (1, 0)}, 2)]
)
def test_a_copy_is_flagged_as_one(options: dict, flags: int) -> None:
    capsule = tw.tensor([1, 2], GPU).__dlpack__(max_version=(1, 0), **options)
    pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    managed = pointer(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor_versioned")
    # After the version, the manager's context and the deleter.
    assert ctypes.c_uint64.from_address(managed + 24).value == flags


def test_memory_that_another_library_saw_is_reused_only_after_its_work() -> None:
    gpu = open_gpu(0)
    with gpu:
        theirs = gpu.api.Stream(1)  # Non-blocking, so nothing waits for it by default.
        for _ in range(30):
            tensor = tw.tensor(np.zeros(123, "uint8"), GPU)
            theirs.synchronize()
            assert not tensor.numpy().any()
            gpu.api.memset_d8_async(start(tensor), 255, 123, theirs)
            del tensor
        theirs.synchronize()


def test_outputs_for_another_library_soon_cost_no_allocation(simulator) -> None:
    main, a = samples.arithmetic("cuda")["main"], tw.tensor(normal(31, 4), GPU)
    for _ in range(2):
        simulator.take_calls()
        for _ in range(16):
            [output.__dlpack__() for output in main(a, a)]
    calls = simulator.take_calls()
    assert not {"cuMemAlloc", "cuMemFree"} & set(calls)
    assert calls.count("cuCtxSynchronize") == 2 * 16 // 8


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (np.asarray, r"on cuda:0; copy it with \.numpy\(\)"),
        (lambda t: tw.from_dlpack(Foreign(t, strides=(4, 8))), "must be contiguous"),
        (lambda t: tw.from_dlpack(Foreign(t, mask=t)), "it has a mask"),
        (lambda t: tw.from_dlpack(Foreign(t, typestr="<c8", shape=(1,))), "cannot hold complex"),
        (lambda t: tw.from_dlpack(Foreign(t, data=(64, False))), "could not find the memory"),
        (lambda t: tw.from_dlpack(Foreign(t, data=(start(t), True))).copyfrom(t), "read-only"),
        (lambda _: tw.empty(2**50, device=GPU), "cuda:0 is out of memory"),
        (lambda _: tw.empty((-2, -2), device=GPU), "a size is negative"),
    ],
)
def test_mistakes_are_errors(mistake, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        mistake(tw.empty((2, 2), device=GPU))


def test_a_cpu_module_copies_tensors_from_the_gpu() -> None:
    a = normal(3, 4)
    feed = {"a": tw.tensor(a, GPU), "b": Foreign(tw.tensor(a, GPU))}
    assert_close(samples.arithmetic().run(feed), [a + a, a * a])
    graph = samples.executor(samples.arithmetic())
    graph.run(**feed)
    assert_close([graph.get_output(1, tw.empty((3, 4), device=GPU)).numpy()], [a * a])
    with pytest.raises(tw.Error, match="must be on cpu:0, but is on cuda:0"):
        graph.set_input_zero_copy(**feed)


def test_the_tensor_cache_keeps_tensors_on_the_gpu(tmp_path) -> None:
    (tmp_path / "model.safetensors").write_bytes(tw.save_param_dict({"w": tw.tensor([1], GPU)}))
    try:
        tw.tensor_cache.load(tmp_path, GPU)
        tw.tensor_cache.update("copy", tw.tensor_cache.get("w"))
        copy = tw.tensor_cache.get("copy")
        assert (copy.device, copy.numpy().tolist()) == (GPU, [1])
    finally:
        tw.tensor_cache.clear()
