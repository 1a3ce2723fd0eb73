"""Devices, tensors and weights, and the checks of a caller's tensors against a function."""
