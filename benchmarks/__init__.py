"""Measures Tilewright beside its peers. README.md in this folder gives the method."""
