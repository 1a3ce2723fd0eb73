"""Operators that make, reshape, index or select from tensors, with little or no arithmetic."""
