"""Quantizing and dequantizing, and the products of quantized integers."""
