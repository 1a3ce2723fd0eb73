"""An NVIDIA GPU's part in running a program: loading its code, storage, and native calls.

pycuda and cuda-bindings are imported at first use.
"""
