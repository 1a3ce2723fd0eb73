"""Files that get mistaken for ONNX models, known by their first bytes."""

import re

HEAD_BYTES = 256
LFS_POINTER = "a Git LFS pointer; fetch the file with `git lfs pull`"

_EXPORT = "export it to ONNX"
_PYTORCH = "export the model with torch.onnx.export"
_SIGNATURES = {
    rb"(\xef\xbb\xbf)?\s*version https://git-lfs": LFS_POINTER,
    rb"PK\x03\x04": f"a zip archive or a PyTorch checkpoint; unpack it, or {_PYTORCH}",
    rb"\x80[\x02-\x05]": f"a pickle, such as an old PyTorch checkpoint; {_PYTORCH}",
    rb"\x1f\x8b": "compressed with gzip; unpack it",
    rb"\x7fELF": "a compiled library; load it with tw.load_module",
    rb"\x89HDF": f"an HDF5 file, such as a Keras model; {_EXPORT}",
    rb"GGUF": f"a GGUF file; {_EXPORT}",
    rb".\0\0\0TFL3": f"a TensorFlow Lite model; {_EXPORT}",
    rb".\0\0\0ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb'.{4}\0{4}\{"': f"a safetensors file, which has weights but no graph; {_PYTORCH}",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml)": (
        "a web page or XML; if it was downloaded, use the link to the raw file"
    ),
    rb'(\xef\xbb\xbf)?\s*[<{]?\s*"?ir_?[vV]ersion': (
        "an ONNX model in a text form; read it with onnx.load and pass the result"
    ),
}


def other_format(head: bytes) -> str | None:
    """The format of a file with these first bytes, and what the user should do about it."""
    found = (what for start, what in _SIGNATURES.items() if re.match(start, head, re.DOTALL))
    return next(found, None)
