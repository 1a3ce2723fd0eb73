"""An ONNX model as a file and a protobuf: loading it, its limits, and the order of its nodes.

Nothing here knows an operator or builds IR.
"""
