import weakref

import numpy as np
import pytest

import tilewright as tw
from tests.conftest import require_module
from tilewright import dtypes


def test_tensor_and_numpy_copy_but_asarray_shares() -> None:
    source = np.arange(6, dtype=">f4").reshape(2, 3).T
    tensor = tw.tensor(source, tw.cpu())
    assert (tensor.shape, tensor.dtype, tensor.device) == ((3, 2), "float32", tw.cpu())
    before = tensor.numpy()
    np.asarray(tensor)[0, 0] = 9
    assert (source[0, 0], before[0, 0]) == (0, 0)
    assert tensor.numpy().tolist() == [[9, 3], [1, 4], [2, 5]]


def test_copies_between_tensors(target: str) -> None:
    first = tw.empty((2,), "int32", target).copyfrom([1, 2])
    second = first.copyto(tw.cpu())
    first.copyfrom(np.array([3, 4], "int32"))
    assert second.numpy().tolist() == [1, 2]
    assert first.copyto(second).numpy().tolist() == [3, 4]
    with pytest.raises(tw.Error, match=r"cannot copy int32\[1\] into a tensor of int32\[2\]"):
        first.copyfrom([1])
    with pytest.raises(tw.Error, match=r"cannot copy float64\[2\]"):
        first.copyfrom([1.5, 2])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: tw.tensor(["a"]), "cannot hold str"),
        (lambda: tw.tensor([[1], [2, 3]]), "not a regular array"),
        (lambda: tw.empty(3, "float7"), "cannot hold float7"),
        (lambda: tw.empty((2, -1)), r"shape \(2, -1\)"),
        (lambda: tw.empty((2**40, 2**40)), "fit in memory"),
        (lambda: tw.empty(3, device=tw.device("cuda", 99)), "cuda:99 is not available"),
        (lambda: tw.device("tpu"), "'tpu' is not a device"),
        (lambda: tw.from_dlpack([1.0]), "a list: it has no __dlpack__"),
    ],
)
def test_mistakes_are_errors(make, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        make()


def test_devices_go_by_kind_or_by_target() -> None:
    assert tw.device("llvm -mcpu=x86-64-v3") == tw.device("cpu") == tw.cpu()
    assert tw.device("cuda:1") == tw.device("cuda", 1) != tw.device("cuda")
    assert tw.enabled("llvm")
    assert not tw.enabled("tpu")


class Foreign:
    """Another library's tensor, from before DLPack 1.0."""

    def __init__(self, source, device: tuple[int, int] = (1, 0)) -> None:
        self._source, self._device = source, device

    def __dlpack__(self):
        return self._source.__dlpack__()

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device


@pytest.mark.parametrize("dtype", dtypes.ALL)
@pytest.mark.parametrize(
    "export", [Foreign, lambda t: t.__dlpack__(), lambda t: t.__dlpack__(max_version=(1, 0))]
)
def test_dlpack_shares_every_type(dtype: str, export) -> None:
    first = tw.empty((2, 3), dtype)
    second = tw.from_dlpack(export(first))
    assert (second.shape, second.dtype) == ((2, 3), dtype)
    assert np.shares_memory(np.asarray(first), np.asarray(second))


def test_numpy_takes_a_tensor_by_dlpack() -> None:
    tensor = tw.tensor([1, 2])
    np.from_dlpack(tensor)[0] = 5
    assert tensor.numpy().tolist() == [5, 2]


def test_a_shared_tensor_keeps_its_source_alive() -> None:
    source = np.arange(4.0)
    alive = weakref.ref(source)
    tensor = tw.from_dlpack(Foreign(source))
    del source
    assert alive() is not None
    del tensor
    assert alive() is None


def test_a_capsule_serves_once() -> None:
    capsule = np.arange(3).__dlpack__()
    tw.from_dlpack(capsule)
    with pytest.raises(tw.Error, match="not an unused DLPack capsule"):
        tw.from_dlpack(capsule)


def test_memory_of_another_device_is_refused() -> None:
    with pytest.raises(tw.Error, match="device of DLPack type 4; copy it to the CPU"):
        tw.from_dlpack(Foreign(np.arange(3), device=(4, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "int64", "bool"])
def test_pytorch_shares_both_ways(dtype: str) -> None:
    torch = require_module("torch")
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype))
    ours = tw.from_dlpack(theirs)
    assert ours.dtype == dtype
    np.asarray(ours)[0, 1] = 1
    again = torch.from_dlpack(ours)
    again[1, 2] = 1
    assert again.dtype == theirs.dtype
    assert theirs.tolist() == [[0, 1, 0], [0, 0, 1]]
