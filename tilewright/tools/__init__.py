"""The work behind `tilewright check`, `inspect`, `profile` and `tune`.

These modules use the compiler and the runtime, and return data. Only `cli` prints.
"""
