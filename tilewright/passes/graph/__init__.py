"""Passes over the relax graph: simplifying, recognizing layers, choosing layouts and fusing.

They end with calls of kernels whose blocks are not yet scheduled.
"""
