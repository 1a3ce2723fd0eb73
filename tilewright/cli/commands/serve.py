"""`tilewright serve`"""

import logging
import signal
import threading
from pathlib import Path
from typing import Annotated

import typer

from tilewright.runtime.rpc.settings import Settings, new_token
from tilewright.runtime.rpc.transport import TOKEN_VARIABLE, address_of


def command(
    host: Annotated[str, typer.Option(help="The address to listen on.")] = Settings.host,
    port: Annotated[int, typer.Option(help="The port. 0 picks a free one.")] = 9090,
    token: Annotated[
        str | None,
        typer.Option(envvar=TOKEN_VARIABLE, help="The clients' password.", show_default="random"),
    ] = None,
    certificate: Annotated[Path | None, typer.Option(help="A PEM file, for TLS.")] = None,
    private_key: Annotated[Path | None, typer.Option(help="The certificate's PEM key.")] = None,
    insecure: Annotated[
        bool, typer.Option("--insecure", help="Allow an address beyond loopback without TLS.")
    ] = False,
    timeout: Annotated[
        float, typer.Option(help="The seconds that one call may take.")
    ] = Settings.timeout,
    max_upload_mb: Annotated[
        float, typer.Option(help="The limit on the total size of one client's files.")
    ] = Settings.max_upload_mb,
    max_clients: Annotated[int, typer.Option(help="The most sessions.")] = Settings.max_clients,
    imports: Annotated[
        list[str] | None,
        typer.Option(
            "--import", metavar="MODULE", help="A module for each worker to import. Repeatable."
        ),
    ] = None,
) -> None:
    """Run models for clients. Whoever has the token can run any code as this user."""
    from tilewright.runtime.rpc.listener import LOG, Listener

    settings = Settings(
        host=host,
        port=port,
        token=new_token() if token is None else token,
        certificate=certificate and str(certificate),
        private_key=private_key and str(private_key),
        insecure=insecure,
        timeout=timeout,
        max_upload_mb=max_upload_mb,
        max_clients=max_clients,
        imports=tuple(imports or ()),
    )
    with Listener(settings) as listener:
        logging.basicConfig(format="%(asctime)s %(message)s")
        LOG.setLevel(logging.INFO)
        stopped = threading.Event()
        signal.signal(signal.SIGTERM, lambda _number, _frame: stopped.set())
        address = address_of(host, listener.port)
        print(f"serving on {address}{' with TLS' if certificate else ''}", flush=True)
        if token is None:
            print(f"{TOKEN_VARIABLE}={settings.token}", flush=True)
        while not stopped.wait(1):  # Polls, since a signal sent to another thread cannot wake it.
            pass
