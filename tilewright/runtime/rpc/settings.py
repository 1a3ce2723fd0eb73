"""How a server is set up. No server starts without passing the checks here."""

import secrets
from dataclasses import dataclass, field
from typing import cast

from tilewright.errors import Error
from tilewright.runtime.rpc import transport


def new_token() -> str:
    return secrets.token_hex(16)


@dataclass(frozen=True)
class Settings:
    """Plain data, so that it can go to the server's process as JSON. `Server` describes it."""

    host: str = "127.0.0.1"
    port: int = 0
    token: str = field(default_factory=new_token, repr=False)
    certificate: str | None = None
    private_key: str | None = None
    insecure: bool = False
    timeout: float = 300
    max_upload_mb: float = 8000
    max_clients: int = 32
    imports: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        transport.address_of(self.host, self.port)
        transport.token_bytes(self.token)
        transport.checked_seconds(self.timeout)
        if (self.certificate is None) != (self.private_key is None):
            raise Error("TLS needs both a certificate and its private key; give the other too")
        if not (self.tls_keys() or self.insecure or transport.is_loopback(self.host)):
            raise Error(
                f"refusing to serve on {self.host} without TLS, since whoever saw the token could "
                "run any code here; give a certificate and a private key, tunnel to 127.0.0.1 "
                "with SSH, or on a network that you trust pass insecure=True or --insecure"
            )
        for name in ("max_upload_mb", "max_clients"):
            if not isinstance(limit := getattr(self, name), int | float) or not limit > 0:
                raise Error(f"{name} must be a positive number, not {limit!r}")
        if not all(isinstance(cast(object, name), str) for name in self.imports):
            raise Error("imports must be the names of modules, as in ['my_functions']")

    def tls_keys(self) -> tuple[bytes, bytes] | None:
        """The private key and the certificate."""
        if self.certificate is None or self.private_key is None:
            return None
        chain = transport.read_certificate(self.certificate)
        return transport.read_private_key(self.private_key, self.certificate), chain
