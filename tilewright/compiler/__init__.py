"""From a model to a compiled module: the driver, the run of the passes, and the cache.

The forms in which a model may come, and the tuning log that a compile applies, belong here too.
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilewright.compiler.pipeline import parse_module

__all__ = ["parse_module"]


def __getattr__(name: str) -> object:
    """A compile that the cache answers must not pay for importing xDSL."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tilewright.compiler.pipeline import parse_module

    return parse_module
