import pytest

from tilewright.dialects import symbolic as sym
from tilewright.dialects.tir import Buffer, KernelBuilder
from tilewright.passes.cpu.tiles import choose_tile
from tilewright.passes.schedule.patterns import typical
from tilewright.passes.schedule.primitives import Schedule
from tilewright.target import parse_target

N, H, W = map(sym.var, "nhw")


def _vector_extent(source, shape, element):
    x, k = Buffer("x", "float32", source), KernelBuilder([])
    k.block(Buffer("out", "float32", shape), lambda *i: element(x, *i))
    s = Schedule(k.body)
    tile = choose_tile(s, s.stages[0], parse_target("llvm -vector-width=512"))
    return tile.vector and tile.vector.extent


@pytest.mark.parametrize(("height", "width"), [(34, 34), (H + 2, W + 2)])
def test_an_image_is_not_transposed_by_vectors_along_an_open_batch(height, width):
    shapes = (N, 3, height, width), (N, height, width, 3)
    assert _vector_extent(*shapes, lambda x, n, i, j, c: x[n, c, i, j]) != N


def test_a_matrix_with_open_sides_is_transposed_by_vectors():
    assert _vector_extent((H, W), (W, H), lambda x, i, j: x[j, i]) == H


def test_the_frames_of_a_sound_of_open_length_are_not_taken_to_be_few():
    assert typical((N - 400) // 160 + 1) > 32
    assert typical(N // 160) > 32
    assert typical(sym.minimum(N, 3)) == 3
