"""The node tests that do not pass. These lists only shrink: one that passes must be taken out."""

REFUSED = {
    # A condition from data chooses between a scalar and a vector, so a rank would depend on it.
    "test_affine_grid_3d_align_corners_expanded",
}

DISPUTED = {
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True",
    "test_dft_inverse",
    "test_dft_inverse_opset19",
}
"""Their expected outputs are not what ONNX specifies, as test_disputed.py shows."""
