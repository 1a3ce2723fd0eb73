"""`--remote`: the options that name a server, and a command's session with it."""

from __future__ import annotations

import re
from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.progress import working
from tilewright.cli.report import Report

_PANEL = "On a server"

Address = Annotated[
    str | None,
    typer.Option(
        "--remote", metavar="HOST:PORT", help="Run on `tilewright serve`.", rich_help_panel=_PANEL
    ),
]
Token = Annotated[
    str | None,
    typer.Option(
        "--token",
        help="The server's token.",
        show_default="$TILEWRIGHT_RPC_TOKEN",
        rich_help_panel=_PANEL,
    ),
]
Certificate = Annotated[
    Path | None,
    typer.Option("--certificate", help="Use TLS, and trust this PEM file.", rich_help_panel=_PANEL),
]
Insecure = Annotated[
    bool,
    typer.Option("--insecure", help="Allow another host without TLS.", rich_help_panel=_PANEL),
]


@contextmanager
def connected(
    address: str | None, token: str | None, certificate: Path | None, insecure: bool, report: Report
) -> Generator[tw.rpc.Session | None]:
    """`None` stands for this process, here and below."""
    if address is None:
        if token or certificate or insecure:
            raise tw.Error("--token, --certificate and --insecure need --remote HOST:PORT; add it")
        yield None
        return
    if not (match := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address.strip())):
        raise tw.Error(
            f"cannot read --remote '{address}'; write HOST:PORT, as in 127.0.0.1:9090 or [::1]:9090"
        )
    host, port = match[1] or match[2], int(match[3])
    with working(f"connecting to {address}"):
        session = tw.rpc.connect(host, port, token, certificate=certificate, insecure=insecure)
    with session:
        report.say(f"connected to {address}")
        report.add(remote=address)
        yield session


def target_on(session: tw.rpc.Session | None, target: str) -> str:
    """A target that names no machine means the one that will run the code."""
    kind, *options = target.split() or [""]
    names = {option.lstrip("-").partition("=")[0] for option in options}
    if not session or kind not in ("llvm", "cpu", "cuda") or names & {"mcpu", "mtriple", "arch"}:
        return target
    return " ".join([session.target_for(kind), *options])
