"""Searches for faster tile sizes by measuring them. docs/tuning.md explains the steps."""

from tilewright.tools.tuning.entry import tune
from tilewright.tools.tuning.results import KernelResult, TuningResult

__all__ = ["KernelResult", "TuningResult", "tune"]
