"""The CPU's schedule rules, and the cost model that picks their tiles.

A rule only orders a block's work. What changes the arithmetic belongs in `algorithms`.
"""
