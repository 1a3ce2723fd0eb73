"""Who is admitted. Addresses other than loopback only ever reach a stand-in for gRPC."""

import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest

import tilewright as tw
from tests.conftest import require_tool
from tests.runtime.rpc.processes import connect, listening, start_server
from tilewright.runtime.rpc import listener, transport
from tilewright.runtime.rpc import server as server_module

ELSEWHERE = ["0.0.0.0", "::", "192.0.2.1", "2001:db8::1", "board.invalid", "127.0.0.1.invalid"]


@pytest.fixture
def fake_grpc(monkeypatch):
    """With this, nothing can listen or connect, in this process or in a new one."""
    fake = mock.MagicMock()
    monkeypatch.setattr(server_module, "start_python", fake.start_python)
    monkeypatch.setattr(transport, "import_grpc", lambda: fake)
    return fake


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """Two unrelated certificates for 127.0.0.1, each with its key."""
    folder = tmp_path_factory.mktemp("keys")
    pairs = [(folder / f"{name}.crt", folder / f"{name}.key") for name in ("ours", "theirs")]
    for certificate, key in pairs:
        options = "-x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
        command = [require_tool("openssl"), "req", *options.split(), "-keyout", key]
        command += ["-out", certificate, "-addext", "subjectAltName=IP:127.0.0.1"]
        subprocess.run(command, check=True, capture_output=True)
    return pairs


@pytest.mark.parametrize("host", ELSEWHERE)
def test_another_address_needs_tls_or_consent(fake_grpc, keys, host):
    with pytest.raises(tw.Error, match=r"refusing to serve on .* without TLS.*insecure=True"):
        tw.rpc.Server(host)
    with pytest.raises(tw.Error, match=r"refusing to send a token to .* without TLS"):
        tw.rpc.connect(host, 9090, token="secret")
    assert not fake_grpc.mock_calls

    ports = fake_grpc.server.return_value
    with listening(host=host, certificate=keys[0][0], private_key=keys[0][1]):
        assert (ports.add_secure_port.call_count, ports.add_insecure_port.call_count) == (1, 0)
    with listening(host=host, port=7, insecure=True):
        ports.add_insecure_port.assert_called_with(f"[{host}]:7" if ":" in host else f"{host}:7")


@pytest.mark.parametrize("host", ["::1", "localhost", "127.8.9.10"])
def test_loopback_has_other_spellings(fake_grpc, host):
    with listening(host=host):
        fake_grpc.server().add_insecure_port.assert_called_once()


def test_the_default_is_loopback_and_a_new_token(server):
    with tw.rpc.Server() as second:
        assert second.host == "127.0.0.1"
        assert second.token != server.token
        assert len(second.token) >= 32
        assert second.token not in repr(second) + Path(f"/proc/{second.pid}/cmdline").read_text()


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"host": ""}, "not a host"),
        ({"host": "unix:socket", "insecure": True}, "not a host"),
        ({"host": "127.0.0.1:80"}, "not a host"),
        ({"port": 70000}, "not a port"),
        ({"port": "80"}, "not a port"),
        ({"token": ""}, "not blank"),
        ({"timeout": float("nan")}, "positive number of seconds"),
        ({"max_clients": 0}, "max_clients must be"),
        ({"max_upload_mb": None}, "max_upload_mb must be"),
        ({"certificate": "x.crt"}, "needs both"),
        ({"certificate": "absent.crt", "private_key": "x.key"}, "cannot read .* absent.crt"),
        ({"certificate": __file__, "private_key": "x.key"}, "pass a PEM file"),
    ],
)
def test_bad_settings_are_refused(fake_grpc, options, text):
    with pytest.raises(tw.Error, match=text):
        tw.rpc.Server(**options)
    assert not fake_grpc.mock_calls


@pytest.fixture
def nearby():
    with listening() as server:
        yield server


def test_no_worker_starts_without_the_token(nearby, grpc, monkeypatch):
    server = nearby
    monkeypatch.setattr(listener, "WorkerProcess", started := mock.Mock())
    monkeypatch.delenv("TILEWRIGHT_RPC_TOKEN", raising=False)
    for token in ("wröng", server.token[:-1], server.token + "0"):
        with pytest.raises(tw.Error, match="the token is wrong"):
            tw.rpc.connect(server.host, server.port, token=token)
    with pytest.raises(tw.Error, match="takes the server's token"):
        tw.rpc.connect(server.host, server.port)
    with open_channel(grpc, server) as channel, pytest.raises(grpc.RpcError) as refusal:
        next(channel.stream_stream(f"/{transport.SERVICE}/{transport.METHOD}")(iter([])))
    assert refusal.value.code() == grpc.StatusCode.UNAUTHENTICATED
    assert not started.called


def open_channel(grpc, server):
    return grpc.insecure_channel(f"{server.host}:{server.port}", [("grpc.enable_http_proxy", 0)])


def test_a_malformed_request_ends_only_its_session(server, grpc, monkeypatch):
    with open_channel(grpc, server) as channel:
        start = channel.stream_stream(f"/{transport.SERVICE}/{transport.METHOD}")
        with pytest.raises(grpc.RpcError, match="malformed"):
            list(start(iter([b"?"]), metadata=[(transport.TOKEN_KEY, server.token.encode())]))
    monkeypatch.setenv("TILEWRIGHT_RPC_TOKEN", server.token + "\n")
    with tw.rpc.connect(server.host, server.port) as remote:
        assert remote.cpu().exist


def test_tls_checks_the_servers_certificate(keys):
    (certificate, key), (other_certificate, other_key) = keys
    with pytest.raises(tw.Error, match="cannot use the private key"):
        start_server(certificate=certificate, private_key=other_key)
    with start_server(certificate=certificate, private_key=key, token="chosen") as server:
        for wrong in (None, other_certificate):
            with pytest.raises(tw.Error, match="no server answers"):
                connect(server, certificate=wrong)
        with tw.rpc.connect(server.host, server.port, "chosen", certificate=certificate) as remote:
            assert tw.tensor([1, 2], remote.cpu()).numpy().tolist() == [1, 2]


def test_a_port_is_never_shared(server):
    with pytest.raises(tw.Error, match=f"cannot listen on 127.0.0.1:{server.port}"):
        tw.rpc.Server(server.host, server.port)


def test_an_absent_or_different_server_is_reported(server, monkeypatch):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(tw.Error, match=r"no server answers.*tilewright serve"):
            tw.rpc.connect(*reserved.getsockname(), token="secret")
    monkeypatch.setattr(transport, "SERVICE", "tilewright.rpc.v0.Sessions")
    with pytest.raises(tw.Error, match="another protocol"):
        connect(server)


def test_a_full_server_admits_a_client_when_one_leaves():
    with listening(max_clients=1) as server:
        with connect(server), pytest.raises(tw.Error, match="limit of 1 clients"):
            connect(server)
        with connect(server) as remote:
            assert remote.cpu().exist


@pytest.mark.slow
def test_a_failed_import_is_reported():
    server = tw.rpc.Server(imports=["absent_module"])
    with server, pytest.raises(tw.Error, match="cannot import absent_module"):
        connect(server)


def test_only_a_real_connection_needs_grpc(server, monkeypatch):
    monkeypatch.setitem(sys.modules, "grpc", None)
    with pytest.raises(tw.Error, match="install the rpc extra"):
        tw.rpc.connect("127.0.0.1", server.port, server.token)
    with tw.rpc.LocalSession() as session:
        assert session.cpu() == tw.cpu()
