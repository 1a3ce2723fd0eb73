"""From a graph of kernel calls to the host program."""
