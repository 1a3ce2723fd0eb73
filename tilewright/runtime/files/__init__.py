"""Compiled models as files. docs/file-formats.md describes the bytes."""
