"""Fusion across contractions: a chain of kernels runs by bands of rows, within the cache."""

from tilewright.passes.algorithms.bands.chains import FuseBands

__all__ = ["FuseBands"]
