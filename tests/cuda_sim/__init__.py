"""A simulated GPU for tests. docs/cuda-simulator.md says how it works and what it cannot show."""
