"""Every step from an imported graph to kernels and a host program."""
