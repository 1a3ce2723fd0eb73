"""From a graph of scheduled kernels to the host program: barriers, workspace and memory."""
