"""`tilewright c-flags`"""

import shlex

from tilewright.runtime.native import compiler_flags


def command() -> None:
    """Print the C compiler's arguments for building the C API into a program."""
    # A shell's $(...) does not remove quotes, so only a path that would be split gets them.
    print(*(shlex.quote(flag) if " " in flag else flag for flag in compiler_flags()))
