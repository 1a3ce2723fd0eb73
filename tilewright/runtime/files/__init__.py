"""Reading and writing compiled models and weights. docs/file-formats.md describes the bytes."""
