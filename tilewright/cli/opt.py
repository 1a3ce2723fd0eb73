"""`tilewright-opt`: runs passes on IR text, with the flags of `xdsl-opt`."""

import io
import sys
from pathlib import Path
from typing import IO

from xdsl.dialects.builtin import ModuleOp
from xdsl.utils.exceptions import ArgSpecParseError, DiagnosticException, ParseError
from xdsl.xdsl_opt_main import xDSLOptMain

from tilewright.compiler import ir_files
from tilewright.dialects import relax
from tilewright.dtypes import Array
from tilewright.errors import Error


class _Kept(io.StringIO):
    def close(self) -> None:
        """xDSL closes its output stream, but `run` still has to read the text."""


class _Opt(xDSLOptMain):
    """With `-o`, passes see the weights, and what they make of them is saved beside the result.

    Without it they leave large weights alone, so the printed IR still fits the input's file.
    """

    def __init__(self) -> None:
        super().__init__(description="Run Tilewright's passes on relax, tir and vm text.")
        self._path = None if self.args.output_file is None else Path(self.args.output_file)
        self._text = _Kept()
        self._weights: dict[str, Array] = {}

    def get_input_stream(self) -> tuple[IO[bytes], str]:
        stream, extension = super().get_input_stream()
        with stream:
            text = ir_files.decode(stream.read(), self.get_input_name())
        return io.BytesIO(text.encode()), extension.lower()

    def prepare_output(self) -> IO[str]:
        return self._text if self._path else sys.stdout

    def apply_passes(self, prog: ModuleOp) -> None:
        if self._path:
            ir_files.load_weights(prog, Path(self.args.input_file or "").parent)
        super().apply_passes(prog)
        if self._path:
            self._weights |= ir_files.name_weights(prog, self._path)
        elif ir_files.WEIGHTS in prog.attributes and relax.weight_table(prog):
            print("warning: the passes made weights, which only -o FILE saves", file=sys.stderr)

    def run(self) -> None:
        super().run()
        if self._path:
            ir_files.write_text(self._path, self._text.getvalue(), self._weights)


def main() -> None:
    try:
        _Opt().run()
    except (
        Error,
        ArgSpecParseError,
        DiagnosticException,
        ParseError,
        OSError,
        ValueError,
    ) as error:
        sys.exit("\n".join([f"error: {error}", *getattr(error, "__notes__", ())]))
    except RecursionError:
        sys.exit("error: invalid IR: it is nested too deeply")
    except KeyboardInterrupt:
        sys.exit(130)
