"""Writes the table of docs/operators.md from the registry.

python -m tests.frontend.operator_table
"""

import re
from collections import defaultdict
from pathlib import Path

from tilewright import frontend
from tilewright.frontend.building.node import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=\| Family \| Operators \|\n\|---\|---\|\n)(.+\n)+")
_FAMILIES = {
    "control": "Control flow and sequences",
    "frontend": "Defined by a function body",
    "math": "Arithmetic, reductions and norms",
    "nn": "Network layers",
    "quantized": "Quantization",
    "signal": "Signals",
    "tensor": "Shapes and indexing",
    "vision": "Images and boxes",
    "microsoft": "Network layers",
}


def current_page() -> str:
    """The page, with a row for each family of operators."""
    families = defaultdict(list)
    for name, convert in sorted(OPERATORS.items()):
        package = getattr(convert, "func", convert).__module__.rpartition(".")[0]
        if package.startswith(frontend.__name__):  # Others are custom operators.
            domain, _, op_type = name.rpartition(".")
            family = f"`{domain}`" if domain else _FAMILIES[package.rpartition(".")[2]]
            families[family].append(f"`{op_type}`")
    rows = "".join(f"| {key} | {' '.join(names)} |\n" for key, names in sorted(families.items()))
    page, found = _TABLE.subn(rows, PAGE.read_text())
    assert found == 1, f"{PAGE} must have one table of operators"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
