"""python -m benchmarks.chart RESULTS.json CHART.svg: the `latency` benchmark's ratios as bars."""

import json
import sys
from collections.abc import Sequence
from html import escape
from pathlib import Path

from benchmarks.report import Row

_LABELS, _UNIT, _ROW, _TOP = 190, 420, 22, 30


def chart(rows: Sequence[Row]) -> str:
    rows = [row for row in rows if row.get("ratio")]
    longest = max([1, *(row["ratio"] for row in rows)])
    width, height = _LABELS + round(_UNIT * longest) + 50, _TOP + _ROW * len(rows) + 10
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" '
        'font-family="sans-serif" font-size="13" fill="#222">',
        '<rect width="100%" height="100%" fill="white"/>',
        f'<text x="{_LABELS}" y="18">Tilewright\'s time (shorter is faster)</text>',
        f'<text x="{_LABELS + _UNIT}" y="18" text-anchor="middle">faster peer</text>',
    ]
    for number, row in enumerate(rows):
        top, length = _TOP + number * _ROW, round(_UNIT * row["ratio"])
        is_mean = "engines" not in row
        label = row["model"] if is_mean else f"{row['model']} {row['workload']}"
        parts += [
            f'<text x="{_LABELS - 8}" y="{top + 13}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{_LABELS}" y="{top}" width="{length}" height="{_ROW - 5}" '
            f'fill="{"#444" if is_mean else "#2a6fb0"}"/>',
            f'<text x="{_LABELS + length - 5}" y="{top + 13}" text-anchor="end" fill="white">'
            f"{row['ratio']:.2f}</text>",
        ]
    parts.append(f'<path d="M{_LABELS + _UNIT} {_TOP - 6}V{height - 8}" stroke="#222"/>')
    return "\n".join([*parts, "</svg>\n"])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    Path(sys.argv[2]).write_text(chart(json.loads(Path(sys.argv[1]).read_text())["rows"]))
