"""Zero copy and CUDA graphs. The tests one folder up ask the rest of both targets."""

from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

import tilewright as tw
from tests.compiler.test_build import ADD
from tests.models import assert_close, normal, reference
from tests.runtime import samples

pytestmark = pytest.mark.cuda

GPU = tw.cuda()
A, B = normal(3, 4, seed=1), normal(3, 4, seed=2)


def replayer(lib: tw.Module) -> tw.CudaGraphModule:
    return tw.CudaGraphModule(lib["cuda_graph_create"](GPU))


both_executors = pytest.mark.parametrize("make", [samples.executor, replayer])


def placed(array: np.ndarray, offset: int = 0) -> tw.Tensor:
    """A copy on the GPU that starts `offset` bytes after a 256-byte boundary."""
    block = tw.empty(offset + array.nbytes, "uint8", GPU)
    start = block.__cuda_array_interface__["data"][0] + offset
    interface = {"shape": array.shape, "typestr": array.dtype.str, "data": (start, False)}
    view = tw.from_dlpack(SimpleNamespace(__cuda_array_interface__=interface, block=block))
    return view.copyfrom(array)


@both_executors
@pytest.mark.parametrize("offset", [0, 4])
def test_zero_copy_sees_and_fills_the_callers_memory(make, offset: int) -> None:
    graph = make(samples.arithmetic("cuda"))
    a, total = placed(A, offset), placed(A, offset)
    graph.set_input_zero_copy(a=a, b=placed(B))
    graph.set_output_zero_copy(sum=total)
    for step in range(3):
        a.copyfrom(A + step)
        graph.run()
        assert_close([total.numpy(), graph.get_output(1).numpy()], [A + step + B, (A + step) * B])


def test_only_misaligned_tensors_are_staged(simulator) -> None:
    graph = samples.executor(samples.arithmetic("cuda"))
    for offset, count in ((16, 0), (8, 2)):
        graph.set_input_zero_copy(a=placed(A, offset), b=placed(B))
        graph.set_output_zero_copy(sum=placed(A, offset))
        simulator.take_calls()
        graph.run()
        assert simulator.take_calls().count("cuMemcpyDtoDAsync") == count


@pytest.mark.parametrize("offset", [0, 8])
def test_zero_copy_output_of_a_size_that_depends_on_the_data(offset: int) -> None:
    graph, room = replayer(samples.nonzero("cuda")), placed(np.full(3, -1), offset)
    graph.set_output_zero_copy(where=room)
    graph.run(x=[0, 1, 0, 1])
    assert (room.numpy().tolist(), graph.get_output(0).shape) == ([1, 3, -1], (1, 2))
    with pytest.raises(tw.Error, match="no room for the 32 bytes"):
        graph.run(x=[1, 1, 1, 1])


def test_unfit_memory_is_refused() -> None:
    graph, a = samples.executor(samples.arithmetic("cuda")), placed(A)
    with pytest.raises(
        tw.Error, match=r"'a' is used in place, so it must be on cuda:0, but is on cpu"
    ):
        graph.set_input_zero_copy(a=A)
    graph.set_input_zero_copy(a=a)
    with pytest.raises(tw.Error, match="output 'sum' overlaps input 'a'"):
        graph.set_output_zero_copy(sum=a)


def test_a_built_function_writes_to_its_argument_wherever_it_is() -> None:
    add, a = tw.build(ADD, "cuda")["add"], placed(A[0])
    for out in (placed(B[0]), placed(B[0], 4), tw.tensor(B[0])):
        add(a, A[1], out)
        assert_close([out.numpy()], [A[0] + A[1]])
    with pytest.raises(tw.Error, match="is written to, but overlaps"):
        add(a, A[1], a)


def test_only_new_shapes_or_buffers_cause_a_capture() -> None:
    graph = replayer(samples.arithmetic("cuda"))

    def captures(a: np.ndarray, b: np.ndarray) -> int:
        graph.run()
        assert_close([graph.get_output(0).numpy(), graph.get_output(1).numpy()], [a + b, a * b])
        return graph.get_num_captures()

    for step in range(3):
        graph.set_input(a=A + step, b=B)
        assert captures(A + step, B) == 1
    graph.set_input(a=A[:2], b=B[:2])
    assert [captures(A[:2], B[:2]) for _ in range(2)] == [2, 2]
    graph.set_input_zero_copy(b=placed(B[1:]))
    assert [captures(A[:2], B[1:]) for _ in range(2)] == [3, 3]


def test_a_replay_does_not_launch_kernel_by_kernel(simulator) -> None:
    graph = replayer(samples.network(target="cuda"))
    simulator.take_calls()
    for seed in range(3):
        feed = {"image": normal(*samples.IMAGE, seed=seed)}
        graph.run(**feed)
        assert_close([graph.get_output(0).numpy()], reference(samples.network_model(), feed))
    calls = simulator.take_calls()
    assert (calls.count("cuGraphLaunch"), calls.count("cuLaunchKernel")) == (3, 0)


def test_a_replay_uses_new_weights() -> None:
    graph = replayer(samples.network(opt_level=0, target="cuda"))
    feed = {"image": normal(*samples.IMAGE)}
    graph.run(**feed)
    graph.load_params({k: tw.tensor(x, GPU) for k, x in samples.network_weights(seed=7).items()})
    graph.run()
    assert_close([graph.get_output(0).numpy()], reference(samples.network_model(7), feed))


def test_indices_are_checked_in_replays_without_a_new_capture() -> None:
    graph = replayer(samples.lookup("cuda"))
    for ids in ([0, 1], [4, 2], [-1, 3]):
        graph.run(ids=ids)
        assert_close([graph.get_output(0).numpy()], [np.eye(5, dtype="f")[ids]])
        assert graph.get_num_captures() == 1
        with pytest.raises(tw.Error, match="index 7 is out of range"):
            graph.run(ids=[0, 7])


def test_threads_capture_run_and_free_at_once() -> None:
    lib = samples.arithmetic("cuda")

    def work(seed: int) -> None:
        for rows in range(1, 20):
            a, graph = normal(rows, 4, seed=seed), replayer(lib)
            graph.run(a=a, b=a)
            assert_close(
                [graph.get_output(0).numpy(), lib.run({"a": a, "b": a})[1]], [a + a, a * a]
            )

    with ThreadPoolExecutor(4) as callers:
        list(callers.map(work, range(4)))


def test_simulated_times_are_marked_and_not_printed(simulator) -> None:
    result = replayer(samples.arithmetic("cuda")).benchmark(repeat=2, number=1, a=A, b=B)
    assert result.simulated
    assert " ms" not in str(result)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: samples.arithmetic()["default"](GPU), r"'llvm', so it cannot run on cuda:0"),
        (lambda: tw.VirtualMachine(samples.arithmetic(), GPU), r"pass tw\.cpu\(\)"),
        (lambda: samples.arithmetic("cuda")["default"](tw.cpu()), r"cpu:0; pass tw\.cuda\(\)"),
        (lambda: replayer(samples.arithmetic()), "has no CUDA graphs"),
        (lambda: tw.CudaGraphModule(samples.arithmetic("cuda")["default"]()), "cuda_graph_create"),
    ],
)
def test_the_wrong_device_or_executor_is_an_error(mistake, message: str) -> None:
    with pytest.raises(tw.Error, match=message):
        mistake()


COUNTING = """
tir.func @count(%y: !tir.buffer<[n], i32>) {
  %counts = tir.alloc : !tir.buffer<[n], i32, counters>
  tir.block "y" spatial(%i < n) {
    %count = tir.load %counts[%i]
    tir.store %count, %y[%i]
  }
}
"""


@pytest.mark.parametrize("stepping", [False, True])
def test_counters_start_at_zero_whenever_they_grow(stepping: bool) -> None:
    count = tw.VirtualMachine(tw.build(COUNTING, "cuda"), stepping=stepping)["count"]
    for size in (4, 100, 110, 3):
        seen = np.ones(size, "int32")
        count(seen)
        assert not seen.any()
