"""A GPU's driver and memory, and the exchange of that memory with other libraries."""
