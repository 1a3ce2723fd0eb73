"""What this machine and process offer to a model: the CPU and its features, the number of threads,
aligned memory, and Ctrl-C."""
