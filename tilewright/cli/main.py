"""The `tilewright` command. Each subcommand is a file in `commands/`."""

import sys
import warnings
from importlib import metadata
from typing import Annotated, Any

import typer

from tilewright.cli.commands import (
    bench,
    c_flags,
    check,
    claims,
    compile,
    exec,
    generate,
    inspect,
    profile,
    run,
    serve,
    tune,
)
from tilewright.cli.groups import with_groups
from tilewright.errors import Error
from tilewright.progress import hidden, printable

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

_ON_MODELS = compile, run, generate, bench, profile, tune, check, inspect, claims
for _module in (*_ON_MODELS, exec, serve, c_flags):
    app.command(_module.__name__.rpartition(".")[2].replace("_", "-"))(with_groups(_module.command))


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"tilewright {metadata.version('tilewright')}")
        raise typer.Exit


@app.callback()
def root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Compile ONNX models to native code, and run them."""


def _show_warning(message: Warning | str, *_: object, **__: object) -> None:
    with hidden():
        print(f"warning: {printable(str(message))}", file=sys.stderr)


def _command() -> Any:
    """Typer's help would show `<bool>` beside each flag, as if the flag took a value."""
    group: Any = typer.main.get_command(app)
    for command in (group, *group.commands.values()):
        for parameter in command.get_params(typer.Context(command)):
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""
    return group


def main() -> None:
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            _command()()
    except Error as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
