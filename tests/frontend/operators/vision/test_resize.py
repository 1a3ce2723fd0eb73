import numpy as np
from onnx.reference import ReferenceEvaluator

from tests.frontend.graphs import Graph, f32, fails_and_recovers, i64, instructions
from tests.models import assert_close, normal
from tilewright.runtime.program import program

TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners"]
TRANSFORMS += ["asymmetric"]
ROUNDINGS = ["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


def test_nearest():
    g = Graph(19, x=(1, 2, 5, 8))
    for transform in TRANSFORMS:
        for rounding in ROUNDINGS:
            modes = {"coordinate_transformation_mode": transform, "nearest_mode": rounding}
            g("Resize", "x", None, f32(1, 1, 2, 0.5), **modes)
    g("Resize", "x", None, None, i64(13, 3), axes=[-1, 2])
    g.check()


def test_linear_and_cubic():
    g = Graph(19, x=(1, 2, 5, 8))
    for transform in TRANSFORMS:
        modes = {"mode": "linear", "coordinate_transformation_mode": transform}
        g("Resize", "x", None, f32(1, 1, 1.7, 0.6), **modes)
        g("Resize", "x", None, None, i64(1, 2, 1, 16), **modes)
    g("Resize", "x", None, f32(1, 1, 2, 0.8), mode="cubic")
    g("Resize", "x", None, f32(1, 1, 2, 2), mode="cubic", cubic_coeff_a=-0.5, exclude_outside=1)
    for mode in ("linear", "cubic"):
        g("Resize", "x", None, None, i64(1, 2, 3, 3), mode=mode, antialias=1, exclude_outside=1)
    for policy in ("not_larger", "not_smaller"):
        g("Resize", "x", None, None, i64(7, 7), axes=[2, 3], keep_aspect_ratio_policy=policy)
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0}
    g("Resize", "x", f32(0, 0, 0.3, -0.2, 1, 1, 1.2, 0.7), None, i64(1, 2, 4, 5), **crop)
    g.check()


def test_older_forms():
    g = Graph(7, x=(1, 1, 3, 4))
    g("Upsample", "x", scales=[1.0, 1.0, 2.0, 1.5])
    g.check()
    g = Graph(10, x=(1, 1, 5, 4))
    g("Resize", "x", f32(1, 1, 0.6, 2.5))
    g("Resize", "x", f32(1, 1, 2, 2), mode="linear")
    g.check()
    g = Graph(11, x=(1, 1, 5, 4))
    modes = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": "floor"}
    g("Resize", "x", f32(), f32(), i64(1, 1, 7, 3), **modes)
    g.check()


def test_a_simple_scale_keeps_the_shape_symbolic():
    g = Graph(x=("n", 2, "h", "w"))
    g("Resize", "x", None, f32(1, 1, 2, 3))
    g("Resize", "x", None, f32(1, 1, 0.5, 1.5), mode="linear")
    lib = g.check(g.feed(n=1, h=2, w=1), g.feed(n=2, h=7, w=13))
    assert not instructions(lib, program.ReadElement)


def test_scales_and_sizes_from_data():
    g = Graph(x=(1, 2, "h", "w"), scales=f32(0.7, 2.2), sizes=i64(9, 4))
    g("Resize", "x", None, "scales", axes=[2, 3], name="scaled")
    g("Resize", "x", None, None, "sizes", axes=[2, 3], mode="linear", name="sized")
    lib = g.check(good := g.feed(h=10, w=3), g.feed(h=2, w=17))
    fails_and_recovers(lib, good, "'scaled': .* scales must be positive", scales=f32(1, -1))
    fails_and_recovers(lib, good, "'sized': .* must not be negative", sizes=i64(1, -1))
    fails_and_recovers(lib, good, "'sized': cannot resize an empty axis", x=normal(1, 2, 0, 3))


def test_integers_keep_their_type():
    g = Graph(x=np.arange(0, 240, 20, dtype=np.uint8).reshape(1, 1, 3, 4))
    for mode in ("nearest", "linear"):
        g("Resize", "x", None, f32(1, 1, 2, 2), mode=mode)
    g.check()


def test_antialiased_and_cubic_integers_are_rounded():
    g = Graph(19, x=np.random.default_rng(0).integers(0, 256, (1, 1, 7, 8), np.uint8))
    g("Resize", "x", None, f32(1, 1, 0.6, 0.7), mode="linear", antialias=1)
    g("Resize", "x", None, f32(1, 1, 1.7, 1.3), mode="cubic")
    assert_close(g.compile().run(g.feed()), ReferenceEvaluator(g.model()).run(None, g.feed()))


def test_needs_scales_or_sizes():
    g = Graph(x=(2, 3))
    g("Resize", "x", None, f32(1, 1), i64(2, 3), name="both")
    g.refused("Resize node 'both': it needs either scales or sizes")
