"""Searches the free choices of a model's schedules by measuring them. See docs/tuning.md."""

from tilewright.tools.tuning.entry import tune
from tilewright.tools.tuning.results import KernelResult, TuningResult

__all__ = ["KernelResult", "TuningResult", "tune"]
