"""Arithmetic: elementwise operators, products, reductions, norms and random numbers."""
