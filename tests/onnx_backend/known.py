"""The node tests that do not pass. The list only shrinks: one that passes must be taken out."""

DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
}
"""Their expected outputs are not what ONNX specifies, as test_disputed.py shows."""
