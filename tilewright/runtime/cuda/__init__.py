"""An NVIDIA GPU's part in running a program: loading its kernels, storage, and launches.

pycuda and cuda-bindings are imported at first use.
"""
