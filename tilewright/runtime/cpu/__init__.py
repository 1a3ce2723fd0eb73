"""The CPU's part in running a program: loading its machine code, memory, and native calls."""
