"""Schedule primitives, and the rules that use them."""
