"""The arguments that the subcommands share, and their syntax."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated

import typer

from tilewright.errors import Error
from tilewright.runtime.files.paths import is_library

Shapes = dict[str, tuple[int | None, ...]]

_COMPILING, INPUTS = "Compiling", "Inputs"
_FORMATS = (".mlir", ".npy", ".npz", ".onnx", ".pb")

Model = Annotated[
    Path, typer.Argument(help="An ONNX model, or IR in a .mlir file.", show_default=False)
]
ModelOrLibrary = Annotated[
    Path,
    typer.Argument(
        help="An ONNX model, a .mlir file, or an exported .so or .tar.", show_default=False
    ),
]
Dims = Annotated[
    list[str] | None,
    typer.Option(
        "--dim",
        metavar="NAME=SIZE",
        help="The size of an open dimension, as for random inputs. Repeatable.",
        rich_help_panel=INPUTS,
    ),
]
Seconds = Annotated[float, typer.Option("--seconds", min=0, help="How long to measure.")]
Json = Annotated[bool, typer.Option("--json", help="Print the report as one JSON object.")]


@dataclass
class TargetOptions:
    """What a model is compiled for. A field is `None` if its option was not given."""

    target: Annotated[
        str | None,
        typer.Option(
            help="What to compile for, as in 'llvm -mcpu=x86-64-v3'.",
            show_default="llvm",
            rich_help_panel=_COMPILING,
        ),
    ] = None
    opt_level: Annotated[
        int | None,
        typer.Option(
            min=0,
            max=3,
            help="0 turns graph passes off.",
            show_default="3",
            rich_help_panel=_COMPILING,
        ),
    ] = None
    input_shape: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=1,3,224,224",
            help="Fix an input's shape; ? leaves a dimension open. Repeatable.",
            rich_help_panel=_COMPILING,
        ),
    ] = None
    shapes: Shapes = field(init=False)

    def __post_init__(self) -> None:
        self.shapes = _parse_shapes(self.input_shape)

    @property
    def level(self) -> int:
        return 3 if self.opt_level is None else self.opt_level

    @property
    def asks_to_compile(self) -> bool:
        return self.target is not None or self.opt_level is not None


@dataclass
class CompileOptions(TargetOptions):
    tuning_log: Annotated[
        str | None,
        typer.Option(
            metavar="FILE",
            help="Apply a log of `tilewright tune`; '' applies none.",
            show_default="$TILEWRIGHT_TUNING_LOG",
            rich_help_panel=_COMPILING,
        ),
    ] = None
    state: Annotated[
        list[str] | None,
        typer.Option(
            metavar="INPUT=OUTPUT",
            help="Carry an output to an input of the next run; * matches any text. Repeatable.",
            rich_help_panel=_COMPILING,
        ),
    ] = None

    @property
    def states(self) -> dict[str, str]:
        pairs = [text.partition("=") for text in self.state or ()]
        if wrong := [pair for pair in pairs if not all(pair)]:
            raise Error(
                f"cannot read --state '{''.join(wrong[0])}'; write INPUT=OUTPUT, as in "
                "'past_key_values.*=present.*'"
            )
        return {name: output for name, _, output in pairs}


def check_folder(output: Path) -> None:
    """Refuses an output whose folder is missing. Call this before starting any long work."""
    if not os.path.isdir(output.parent):
        raise Error(f"cannot write {output}: there is no folder {output.parent}; make it first")


def check_output(output: Path | None, writes: str, own_format: str = "") -> None:
    """As `check_folder`, and refuses a name such as `model.onnx`, which is probably an input's."""
    if output is None:
        return
    suffix = output.suffix.lower()
    if is_library(output) or (suffix in _FORMATS and suffix != own_format):
        raise Error(f"{writes}, which {output} is no name for; choose another")
    check_folder(output)


def _parse_shapes(texts: Sequence[str] | None) -> Shapes:
    shapes: Shapes = {}
    for text in texts or ():
        name, _, sizes = text.rpartition("=")  # A name may hold any character.
        dims = [dim.strip() for dim in sizes.split(",")] if sizes else []
        if not name or not all(dim == "?" or dim.isdecimal() for dim in dims):
            raise Error(
                f"cannot read --input-shape '{text}'; write NAME=1,3,224,224, with ? for a "
                "dimension that stays open"
            )
        shapes[name] = tuple(None if dim == "?" else int(dim) for dim in dims)
    return shapes


def parse_dims(texts: Sequence[str] | None) -> dict[str, int]:
    dims: dict[str, int] = {}
    for text in texts or ():
        name, _, size = text.rpartition("=")
        if not name or not size.isdecimal():
            raise Error(f"cannot read --dim '{text}'; write NAME=SIZE, as in sequence=128")
        dims[name] = int(size)
    return dims
