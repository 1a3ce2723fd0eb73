"""Branches and loops, and the sequences and optionals that pass through them."""
