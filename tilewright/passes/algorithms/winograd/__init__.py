"""Winograd convolution: a 3 × 3 window as a batch of smaller products, between two transforms."""

from tilewright.passes.algorithms.winograd.rewrite import Winograd

__all__ = ["Winograd"]
