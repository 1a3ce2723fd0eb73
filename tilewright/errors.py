"""The one exception that a user of Tilewright has to catch."""

__all__ = ["Error"]


class Error(Exception):
    """A mistake that the caller can mend. The message names the node, input or file."""
