"""The GPU's schedule rules, the patterns that bind loops to threads, and the check of the result.

A rule only orders a block's work. What changes the arithmetic belongs in `algorithms`.
"""
