"""Searches the free choices of a model's schedules by measuring them. See docs/tuning.md."""

from tilewright.tuning.entry import tune
from tilewright.tuning.results import KernelResult, TuningResult

__all__ = ["KernelResult", "TuningResult", "tune"]
