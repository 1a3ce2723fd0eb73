"""From a model to a compiled module: `tw.compile`, the running of the passes, and the cache.

Reading IR files, PyTorch programs and tuning logs for a compile belongs here too.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.compiler.pipeline import parse_module

__all__ = ["parse_module"]


def __getattr__(name: str) -> object:
    """Imports `parse_module` late, so that a compile found in the cache never imports xDSL."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilewright.compiler.pipeline import parse_module

    return parse_module
