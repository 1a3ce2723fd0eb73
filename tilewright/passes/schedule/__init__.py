"""The schedule primitives, and how a schedule becomes loops.

Nothing here knows a target: the rules that use the primitives are in `cpu` and `gpu`.
"""
