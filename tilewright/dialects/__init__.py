"""The three dialects: `relax` for graphs, `tir` for loops and `vm` for the host program."""
