"""The gRPC settings that a server and its clients share. grpcio is untyped, so it is `Any`."""

import ipaddress
import os
import re
import ssl
from numbers import Integral, Real
from typing import Any

from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.runtime.files.paths import as_path

SERVICE, METHOD = "tilewright.rpc.v2.Sessions", "Open"
"""One stream in both directions, which lasts as long as the session. `wire` has its content."""

TOKEN_KEY = "tilewright-token-bin"
TOKEN_VARIABLE = "TILEWRIGHT_RPC_TOKEN"

# Pings find a peer that vanished without closing its socket. They do not need Python's lock.
KEEPALIVE = {
    "grpc.keepalive_time_ms": 20_000,
    "grpc.keepalive_timeout_ms": 40_000,
    "grpc.http2.ping_timeout_ms": 40_000,
    "grpc.http2.max_pings_without_data": 0,
    "grpc.http2.max_ping_strikes": 0,
}


def import_grpc() -> Any:
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # Or it reports every goodbye on stderr.
    return import_extra("grpc", "rpc", "a server and its clients need grpcio")


def address_of(host: object, port: object) -> str:
    if not isinstance(host, str) or not (_ip(host) or re.fullmatch(r"[\w.-]+", host, re.ASCII)):
        raise Error(f"{host!r} is not a host; pass an IP address or a name, with the port apart")
    if not isinstance(port, Integral) or not 0 <= int(port) < 1 << 16:
        raise Error(f"{port!r} is not a port; pass a number from 0 to 65535")
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Judged without a DNS lookup, since a name may resolve to something else the next time."""
    return host.lower() == "localhost" or bool((ip := _ip(host)) and ip.is_loopback)


def token_bytes(token: object) -> bytes:
    if not isinstance(token, str) or not token.strip() or len(token) > 1000:
        raise Error("a token must be a string that is not blank, of at most 1,000 characters")
    return token.strip().encode(errors="surrogateescape")


def checked_seconds(seconds: object) -> float:
    if not isinstance(seconds, Real) or not float(seconds) > 0:
        raise Error(f"a timeout must be a positive number of seconds, not {seconds!r}")
    return min(float(seconds), 1e6)  # A socket cannot wait much longer.


def read_certificate(path: str | os.PathLike[str]) -> bytes:
    """Checked here, since gRPC would say only that it cannot connect or listen."""
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(as_path(path))
        return as_path(path).read_bytes()
    except OSError as error:
        raise Error(
            f"cannot read the certificate {path} ({error.strerror}); pass a PEM file"
        ) from None


def read_private_key(path: str | os.PathLike[str], certificate: str | os.PathLike[str]) -> bytes:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, as_path(path), "")
        return as_path(path).read_bytes()
    except OSError as error:
        raise Error(
            f"cannot use the private key {path} ({error.strerror}); pass the key of {certificate}, "
            "as a PEM file with no password"
        ) from None


def _ip(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None
