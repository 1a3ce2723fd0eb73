"""What a command prints: lines for a person as they come, or one JSON object at the end."""

import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self, TextIO, cast

import numpy as np

from tilewright.dtypes import Array
from tilewright.progress import hidden, printable
from tilewright.runtime.program.listing import format_type


def size_text(count: float) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.1f} {unit}"
    return f"{count:.0f} B"


def _finite(value: Any) -> Any:
    """Replaces each NaN and infinity, which JSON lacks, by `None`."""
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in cast(dict[str, Any], value).items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in cast(Sequence[Any], value)]
    return None if isinstance(value, float) and not math.isfinite(value) else value


class Report:
    """A command gives each fact twice: to `say` as text, and to `add` as data for `--json`."""

    def __init__(self, as_json: bool, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._as_json = as_json
        self._fields: dict[str, Any] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if self._as_json and error is None:
            print(json.dumps(_finite(self._fields), indent=2))

    def add(self, **fields: object) -> None:
        self._fields |= fields

    def say(self, line: str = "") -> None:
        if not self._as_json:
            with hidden():
                print(printable(line), file=self._stream, flush=True)

    def table(self, alignments: str, rows: Sequence[Sequence[str]]) -> None:
        """`alignments` has a `<` or a `>` for each column."""
        cells = [list(map(printable, row)) for row in rows]
        widths = [max(map(len, column)) for column in zip(*cells)]
        for row in cells:
            padded = (f"{cell:{side}{width}}" for cell, side, width in zip(row, alignments, widths))
            self.say("  ".join(padded).rstrip())

    def wrote(self, path: Path) -> None:
        size = path.stat().st_size
        self.say(f"wrote {path} ({size_text(size)})")
        self._fields.setdefault("wrote", []).append({"path": str(path), "bytes": size})

    def arrays(self, role: str, arrays: Mapping[str, Array]) -> list[dict[str, object]]:
        """Prints a summary of each array, and returns the summaries as data."""
        summaries: list[dict[str, object]] = []
        for name, array in arrays.items():
            figures: dict[str, float] = {}
            if array.size:
                values = array.astype(np.float64)
                with np.errstate(all="ignore"):  # Infinities of both signs have no mean.
                    figures = {x: float(getattr(values, x)()) for x in ("min", "mean", "max")}
            kind = format_type(array.dtype.name, array.shape)
            self.say(
                f"{role} {name}: {kind}" + "".join(f", {x} {y:.6g}" for x, y in figures.items())
            )
            summaries.append(
                {"name": name, "dtype": array.dtype.name, "shape": array.shape, **figures}
            )
        return summaries
