"""`--remote`: the options that name a server, and a command's session with it."""

from __future__ import annotations

import re
from collections.abc import Generator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

import tilewright as tw
from tilewright.cli.report import Report
from tilewright.progress import working

_PANEL = "On a server"


@dataclass
class ServerOptions:
    remote: Annotated[
        str | None,
        typer.Option(
            metavar="HOST:PORT", help="Run on `tilewright serve`.", rich_help_panel=_PANEL
        ),
    ] = None
    token: Annotated[
        str | None,
        typer.Option(
            help="The server's token.", show_default="$TILEWRIGHT_RPC_TOKEN", rich_help_panel=_PANEL
        ),
    ] = None
    certificate: Annotated[
        Path | None, typer.Option(help="Use TLS, and trust this PEM file.", rich_help_panel=_PANEL)
    ] = None
    insecure: Annotated[
        bool,
        typer.Option("--insecure", help="Allow another host without TLS.", rich_help_panel=_PANEL),
    ] = False

    @contextmanager
    def connected(self, report: Report) -> Generator[tw.rpc.Session | None]:
        """Yields the session with the server, or `None` if the command runs in this process."""
        if self.remote is None:
            if self.token or self.certificate or self.insecure:
                raise tw.Error(
                    "--token, --certificate and --insecure need --remote HOST:PORT; add it"
                )
            yield None
            return
        host, port = _parse_address(self.remote)
        with working(f"connecting to {self.remote}"):
            session = tw.rpc.connect(
                host, port, self.token, certificate=self.certificate, insecure=self.insecure
            )
        with session:
            report.say(f"connected to {self.remote}")
            report.add(remote=self.remote)
            yield session


def _parse_address(address: str) -> tuple[str, int]:
    if not (match := re.fullmatch(r"(?:\[(.+)\]|([^:]+)):([0-9]{1,5})", address.strip())):
        raise tw.Error(
            f"cannot read --remote '{address}'; write HOST:PORT, as in 127.0.0.1:9090 or [::1]:9090"
        )
    return match[1] or match[2], int(match[3])


def target_on(session: tw.rpc.Session | None, target: str | None) -> str:
    """Adds the server's CPU or GPU to a target that names none, such as plain `llvm`."""
    target = target or "llvm"
    kind, *options = target.split() or [""]
    names = {option.lstrip("-").partition("=")[0] for option in options}
    if not session or kind not in ("llvm", "cpu", "cuda") or names & {"mcpu", "mtriple", "arch"}:
        return target
    return " ".join([session.target_for(kind), *options])
