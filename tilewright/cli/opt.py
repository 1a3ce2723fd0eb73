"""`tilewright-opt`: runs passes on IR text, with the flags of `xdsl-opt`."""

import sys

from xdsl.utils.exceptions import DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from tilewright.errors import Error


def main() -> None:
    try:
        xDSLOptMain(description="Run Tilewright's passes on relax, tir and vm text.").run()
    except (Error, DiagnosticException, ParseError, OSError, ValueError) as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
