"""Where tensors live and code runs."""

from dataclasses import dataclass, field
from typing import Any, Protocol

from tilewright.errors import Error
from tilewright.runtime.arguments import text, whole
from tilewright.runtime.tensors.cuda.driver import require_device

DLPACK_TYPES = {"cpu": 1, "cuda": 2}
_ALIASES = {"llvm": "cpu"}


@dataclass(frozen=True)
class Device:
    kind: str
    index: int = 0

    def __post_init__(self) -> None:
        text(self.kind, "a device's kind")
        object.__setattr__(self, "index", whole(self.index, "a device's index"))

    @property
    def exist(self) -> bool:
        """Whether this process can use it."""
        try:
            usable(self)
        except Error:
            return False
        return True

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index}"


class Peer(Protocol):
    """Another process, which does the operations of `rpc/service.py`."""

    address: str

    def request(self, operation: str, *arguments: object) -> Any: ...


@dataclass(frozen=True)
class RemoteDevice(Device):
    peer: Peer = field(kw_only=True)

    @property
    def exist(self) -> bool:
        return self.peer.request("exists", self)

    def __repr__(self) -> str:
        return f"{self.kind}:{self.index} at {self.peer.address}"


CPU = Device("cpu")


def cpu(index: int = 0) -> Device:
    return Device("cpu", index)


def cuda(index: int = 0) -> Device:
    return Device("cuda", index)


def device(name: str | Device, index: int = 0) -> Device:
    """The device for a kind (`"cpu"`, `"cuda"`, `"cuda:1"`) or for a target (`"llvm ..."`)."""
    if isinstance(name, Device):
        return name
    kind, colon, number = str(name).strip().partition(" ")[0].partition(":")
    kind = _ALIASES.get(kind, kind)
    if kind not in DLPACK_TYPES or (colon and not number.isdecimal()):
        raise Error(
            f"{name!r} is not a device; use tw.cpu(), tw.cuda(), 'cpu', 'cuda' or 'cuda:INDEX'"
        )
    return Device(kind, int(number) if colon else index)


def enabled(target: str) -> bool:
    """Whether this process has a device that runs code for the target."""
    try:
        return device(target).exist
    except Error:
        return False


def usable(name: str | Device) -> Device:
    """The device, if tensors can be put on it."""
    found = device(name)
    if isinstance(found, RemoteDevice):
        raise Error(
            f"the device {found} is on a server, but this works in the calling process; use "
            "remote.load_module or remote.get_function, or pass a local device"
        )
    if found.kind == "cuda":
        try:
            require_device(found.index)
        except Error as error:
            raise Error(f"the device {found} is not available: {error}") from None
    elif found != CPU:
        raise Error(f"the device {found} is not available to Tilewright; use tw.cpu()")
    return found
