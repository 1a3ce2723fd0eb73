"""Watches a compile: times each pass, and saves the IR that it leaves."""

import importlib
import time
from pathlib import Path

from tilewright.cli.report import Report
from tilewright.errors import Error
from tilewright.runtime.files.atomic import writing


class PassLog:
    """Pass it as `after_pass`. The time that it takes itself is not counted."""

    def __init__(self, folder: Path | None) -> None:
        try:
            if folder:
                folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the folder {folder}: {error.strerror}") from None
        importlib.import_module("tilewright.compiler")  # Or that would count as the model's import.
        self._folder = folder
        self._times: list[tuple[str, float]] = []
        self._mark = time.perf_counter()

    def __call__(self, name: str, module: object) -> None:
        self.record(name)
        if self._folder:
            with writing(self._folder / f"{len(self._times) - 1:02}-{name}.mlir") as staged:
                staged.write_text(f"{module!s}\n", encoding="utf-8")
        self._mark = time.perf_counter()

    def record(self, name: str) -> None:
        self._times.append((name, time.perf_counter() - self._mark))

    def show(self, report: Report) -> None:
        report.add(passes=[{"name": name, "seconds": seconds} for name, seconds in self._times])
        total = sum(seconds for _, seconds in self._times)
        rows = [
            (f"{seconds * 1e3:.1f}", f"{seconds / total:.1%}", name)
            for name, seconds in (*self._times, ("total", total))
        ]
        report.table(">><", [("ms", "share", "pass"), *rows])
