"""The `tilewright` and `tilewright-opt` commands."""
