"""Run modules on another machine. docs/rpc.md describes these names."""

from tilewright.runtime.rpc.server import Server
from tilewright.runtime.rpc.session import LocalSession, Session, connect

__all__ = ["LocalSession", "Server", "Session", "connect"]
