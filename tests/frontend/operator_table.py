"""Writes the table of docs/operators.md from the registry.

python -m tests.frontend.operator_table
"""

import re
from collections import defaultdict
from pathlib import Path

from tilewright import frontend
from tilewright.frontend.node import OPERATORS

PAGE = Path(__file__).parents[2] / "docs" / "operators.md"
_TABLE = re.compile(r"(?<=\| Family \| Operators \|\n\|---\|---\|\n)(.+\n)+")


def current_page() -> str:
    """The page, with a row for each file of the frontend that registers operators."""
    families = defaultdict(list)
    for name, convert in sorted(OPERATORS.items()):
        package, _, file = getattr(convert, "func", convert).__module__.rpartition(".")
        if package.startswith(frontend.__name__):  # Others are custom operators.
            domain, _, op_type = name.rpartition(".")
            family = f"`{domain}`" if domain else file.replace("_", " ").capitalize()
            families[family].append(f"`{op_type}`")
    rows = "".join(f"| {key} | {' '.join(names)} |\n" for key, names in sorted(families.items()))
    page, found = _TABLE.subn(rows, PAGE.read_text())
    assert found == 1, f"{PAGE} must have one table of operators"
    return page


if __name__ == "__main__":
    PAGE.write_text(current_page())
