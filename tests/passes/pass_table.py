"""Writes docs/passes.md from the registry, the default pipelines and each pass's docstring.

python -m tests.passes.pass_table
"""

import inspect
from dataclasses import fields
from itertools import pairwise
from pathlib import Path

from tilewright.passes.pipelines import PASSES, default_pipeline
from tilewright.target import parse_target

ROOT = Path(__file__).parents[2]
PAGE = ROOT / "docs" / "passes.md"
_TARGETS = {"CPU": "llvm", "GPU": "cuda -arch=sm_90"}
_HEAD = """\
# Passes

<!-- Written by `python -m tests.passes.pass_table`. Edit the passes' docstrings, not this page. -->

These are the passes of `tw.compile`, in the order in which they first run. Some run again later,
and `tilewright compile --time-passes` lists every run. The columns CPU and GPU give the lowest
`opt_level` at which a pass runs for that target. A dash means that it does not run by default.

Any pass can be run alone in [`tilewright-opt`](dialects.md#tilewright-opt). Its options go in
braces, as in `tir-winograd{target="llvm"}`.

| Pass | CPU | GPU | Options | Does |
|---|---|---|---|---|
"""


def _names(target: str, opt_level: int) -> list[str]:
    return [x.name for x in default_pipeline(parse_target(target), opt_level)]


def _in_order() -> list[str]:
    """The CPU's pipeline, each of the GPU's own passes before its next shared one, and the rest."""
    order, gpu = (list(dict.fromkeys(_names(target, 3))) for target in _TARGETS.values())
    for name, following in reversed(list(pairwise(gpu))):
        if name not in order:
            order.insert(order.index(following), name)
    return order + sorted(PASSES.keys() - order)


def _row(name: str) -> str:
    kind = PASSES[name]
    source = Path(inspect.getfile(kind)).resolve().relative_to(ROOT.resolve())
    levels = [
        next((str(level) for level in range(4) if name in _names(target, level)), "–")
        for target in _TARGETS.values()
    ]
    options = " ".join(f"`{field.name}`" for field in fields(kind))
    summary = kind.__doc__.splitlines()[0]
    return f"| [`{name}`](../{source}) | {' | '.join(levels)} | {options} | {summary} |\n"


def current_page() -> str:
    return _HEAD + "".join(map(_row, _in_order()))


if __name__ == "__main__":
    PAGE.write_text(current_page())
