"""Rows of results as a Markdown table and as JSON."""

import json
import math
import os
import platform
from collections.abc import Sequence
from dataclasses import asdict
from importlib import metadata
from pathlib import Path
from typing import Any

from benchmarks.measure import Options

Row = dict[str, Any]
"""Column names and values. A list is detail that only the JSON has."""


def table(rows: Sequence[Row]) -> str:
    columns = [k for row in rows for k, value in row.items() if not isinstance(value, list)]
    columns = sorted(dict.fromkeys(columns), key=lambda name: name == "failure")
    lines = [[name.replace("_", " ") for name in columns]]
    lines += [[_cell(name, row.get(name)) for name in columns] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |"
        for line in lines
    )


def _cell(column: str, value: Any) -> str:
    if value is None:
        return ""
    if not isinstance(value, float):
        return str(value).partition("\n")[0][:120]
    if column.endswith("error"):
        return f"{value:.1e}"
    if column.endswith("spread"):
        return f"{value:.1%}"
    return f"{value:.0f}" if abs(value) >= 100 else f"{value:.2f}"


def machine() -> dict[str, Any]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    features = facts.get("flags", facts.get("Features", "")).split()
    installed = {d.name: d.version for d in metadata.distributions()}
    packages = ("tilewright", "onnxruntime", "onnxruntime-genai", "openvino", "apache-tvm", "torch")
    return {
        "cpu": facts.get("model name", platform.machine()),
        "vectors": next((x for x in ("avx512f", "avx2", "asimd", "sse2") if x in features), ""),
        "cores": len(os.sched_getaffinity(0)),
    } | {name: installed[name] for name in packages if name in installed}


def write_json(
    path: Path, benchmark: str, facts: dict[str, Any], options: Options, rows: Sequence[Row]
) -> None:
    # JSON has no infinity, which is the error of a wrong shape.
    rows = [{k: "inf" if v == math.inf else v for k, v in row.items()} for row in rows]
    results = {"benchmark": benchmark, "machine": facts, "options": asdict(options)}
    path.write_text(json.dumps(results | {"rows": rows}, indent=2, default=str) + "\n")
