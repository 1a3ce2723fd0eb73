"""An execution provider that plugs into ONNX Runtime. `native/` is the library that it loads, and
`worker.py` is the process that compiles for that library. docs/onnx-runtime.md explains both."""
