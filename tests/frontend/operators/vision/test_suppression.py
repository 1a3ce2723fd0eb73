import numpy as np
import pytest

import tilewright as tw
from tests.frontend.builds import compare, on_each_build, run_guarded
from tests.frontend.graphs import Graph, f32, i64


def detections(batch: int, classes: int, count: int, limit: int, overlap: float = 0.3) -> dict:
    """Whole coordinates and few distinct scores, so that there are ties and boxes of no area."""
    rng = np.random.default_rng(count)
    return {
        "boxes": rng.integers(0, 12, (batch, count, 4)).astype("f"),
        "scores": rng.integers(-4, 9, (batch, classes, count)).astype("f"),
        "limit": i64(limit),
        "overlap": f32(overlap),
    }


@on_each_build
def test_suppression(build):
    g = Graph(boxes=("b", "n", 4), scores=("b", "c", "n"), limit=i64(1), overlap=f32(0))
    g("NonMaxSuppression", "boxes", "scores", "limit", "overlap")
    g("NonMaxSuppression", "boxes", "scores", i64(7), "overlap", f32(5), center_point_box=1)
    g("NonMaxSuppression", "boxes", "scores")
    sizes = [(2, 3, 150, 2**63 - 1), (1, 1, 1, 5), (1, 2, 0, 5), (1, 2, 9, -1), (3, 1, 40, 9, 0.0)]
    lib = compare(g, build, *(detections(*each) for each in sizes))

    feed = detections(1, 1, 3, 9)
    odd = {"boxes": np.full((1, 3, 4), np.nan, "f"), "scores": f32(-np.inf, np.nan, 1)[None, None]}
    assert run_guarded(lib, feed | odd)[0].tolist() == [[0, 0, 2], [0, 0, 0]]
    with pytest.raises(tw.Error, match="iou_threshold must be from 0 to 1"):
        lib.run(feed | {"overlap": f32(1.5)})
