"""Watches a compile: times each pass, and saves the IR that it leaves."""

import logging
import time
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path

from tilewright.cli.report import Report
from tilewright.errors import Error
from tilewright.runtime.files.atomic import writing


class PassLog(logging.Handler):
    """Times the passes by their log messages, since an `after_pass` callback would slow them."""

    def __init__(self, folder: Path | None) -> None:
        super().__init__()
        self._folder = folder
        self._times: list[tuple[str, float]] = []
        self._mark = 0.0
        self.after_pass = self._save if folder else None

    @contextmanager
    def listening(self) -> Generator[None]:
        from tilewright.compiler.pipeline import LOG

        try:
            if self._folder:
                self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise Error(f"cannot make the folder {self._folder}: {error.strerror}") from None
        level = LOG.level
        LOG.setLevel(logging.DEBUG)
        LOG.addHandler(self)
        self._mark = time.perf_counter()
        try:
            yield
        finally:
            LOG.removeHandler(self)
            LOG.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        then, self._mark = self._mark, time.perf_counter()
        self._times.append((record.getMessage().removeprefix("finished "), self._mark - then))

    def _save(self, name: str, module: object) -> None:
        assert self._folder is not None
        with writing(self._folder / f"{len(self._times) - 1:02}-{name}.mlir") as staged:
            staged.write_text(f"{module!s}\n", encoding="utf-8")
        self._mark = time.perf_counter()

    def show(self, report: Report) -> None:
        report.add(passes=[{"name": name, "seconds": seconds} for name, seconds in self._times])
        total = sum(seconds for _, seconds in self._times)
        rows = [
            (f"{seconds * 1e3:.1f}", f"{seconds / total:.1%}", name)
            for name, seconds in (*self._times, ("total", total))
        ]
        report.table(">><", [("ms", "share", "pass"), *rows])
