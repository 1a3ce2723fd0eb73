import pytest

from tests.onnx_backend.mutations import outcomes

OPERATORS = (
    "ArgMax", "AveragePool", "Cast", "Concat", "Conv", "ConvTranspose", "DepthToSpace", "Gather",
    "Gemm", "LayerNormalization", "OneHot", "Pack", "Pad", "Reshape", "Resize", "Slice", "Split",
    "Tile", "TopK", "Transpose",
)  # fmt: skip


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_spoiled_node_runs_or_is_named_in_an_error():
    found = list(outcomes(OPERATORS, each=5, seed=0))
    assert [message for kind, message in found if kind not in ("ran", "refused")] == []
    assert {kind for kind, _ in found} == {"ran", "refused"}
