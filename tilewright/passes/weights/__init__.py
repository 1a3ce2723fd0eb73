"""Passes that choose how a constant is stored: packed ahead of time, in 16 bits, or in 2 to 8."""
