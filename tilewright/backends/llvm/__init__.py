"""The CPU backend: it writes kernels and the host program as LLVM IR, and compiles that to an
object file. Start reading at `codegen.py`."""
