"""The CUDA tests and the GPU benchmark on a host with no network. See docs/cuda-simulator.md."""
