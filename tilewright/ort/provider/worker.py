"""The process that compiles one graph for the provider's library. `native/worker.c` starts it.

Its arguments are the model's path, `model` or `subgraph`, `cached` or `afresh`, and then the name
and the value of each provider option. Descriptor 3 has the graph, and 4 its weights.

It replies on descriptor 5, a socket. Each reply is a letter, some text and a zero byte:

    P3 4 7 :PATH    nodes 3, 4 and 7 are a part, whose library is at this path
    I, W            a message to log, as information or as a warning
    E               an error, which the session fails with
    .               the end

The paths stay valid until the provider closes the socket.
"""

import os
import socket
import sys
import tempfile
import warnings
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from tilewright import progress
from tilewright.compiler import cache
from tilewright.compiler.model_digest import file_digest
from tilewright.errors import Error
from tilewright.ort.provider.plan import Plan
from tilewright.ort.provider.settings import Settings, parse_settings
from tilewright.runtime.files import plain
from tilewright.runtime.files.link import link
from tilewright.runtime.host.features import check_machine
from tilewright.runtime.host.mapped_files import MappedFile
from tilewright.runtime.program.artifact import Artifact

if TYPE_CHECKING:
    from tilewright.frontend.model.loading import Source

_MODEL, _WEIGHTS, _SOCKET = 3, 4, 5


@dataclass
class _Request:
    model: BinaryIO
    weights: BinaryIO
    name: str
    is_subgraph: bool
    settings: Settings
    scratch: Path

    def __post_init__(self) -> None:
        digests = [file_digest(file).hex() for file in (self.model, self.weights)]
        self._key = {"graph": digests, "is_subgraph": self.is_subgraph, **self.settings.as_json()}

    def plan(self, afresh: bool) -> Plan:
        entry = cache.entry_for(self._key, cache.PLAN)
        if entry and not afresh:
            with suppress(OSError, ValueError):  # Absent or damaged: either way it is made anew.
                plan = plain.loads(Plan, entry.read_bytes())
                for path in (entry, *(entry.with_name(x.library) for x in plan.claims)):
                    path.stat()  # A library may have been evicted.
                    with suppress(OSError):  # The cache may be read-only.
                        os.utime(path)  # Eviction goes by this date.
                return self._located(plan, entry)

        from tilewright.ort.provider.planning import check_shapes, make_plan

        source = self._source()
        if not self.is_subgraph:
            check_shapes(source, self.settings)
        before = cache.times_kept_out()
        with progress.working(f"compiling {self.name}"):
            plan = make_plan(source, self.settings, self.is_subgraph, self._store)
        if entry and cache.times_kept_out() == before:
            cache.store(entry, lambda path: path.write_bytes(plain.dumps(plan)))
        return self._located(plan, entry)

    @staticmethod
    def _located(plan: Plan, entry: Path | None) -> Plan:
        """A library in the cache goes by its name alone, so that the folder can be moved."""
        folder = entry.parent if entry else Path()
        claims = (replace(x, library=str(folder / x.library)) for x in plan.claims)
        return replace(plan, claims=tuple(claims))

    def _source(self) -> "Source":
        import onnx

        from tilewright.frontend.model.loading import Source

        self.model.seek(0)
        is_empty = not os.fstat(self.weights.fileno()).st_size
        weights = np.frombuffer(b"" if is_empty else MappedFile(self.weights), np.uint8)
        return Source(onnx.ModelProto.FromString(self.model.read()), None, {"weights": weights})

    def _store(self, artifact: Artifact, nodes: tuple[int, ...]) -> str:
        check_machine(artifact.machine)
        write = partial(link, artifact, cc=None, with_interface=False)
        entry = cache.entry_for({**self._key, "nodes": nodes}, cache.LIBRARY)
        if entry and cache.store(entry, write, sum(x.nbytes for x in artifact.weights)):
            return entry.name
        cache.keep_out()
        write(path := Path(tempfile.mkdtemp(dir=self.scratch)) / "part.so")
        return str(path)


def _replies(scratch: Path) -> list[str]:
    path, kind, mode, *words = sys.argv[1:]
    options = dict(zip(words[::2], words[1::2], strict=True))
    with open(_MODEL, "rb") as model, open(_WEIGHTS, "rb") as weights:
        settings, name = parse_settings(options), Path(path).name or "a model"
        request = _Request(model, weights, name, kind == "subgraph", settings, scratch)
        plan = request.plan(afresh=mode == "afresh")
    if report := options.get("report"):
        try:
            with open(report, "ab") as file:
                file.write(plain.dumps(plan).strip() + b"\n")
        except OSError as error:
            raise Error(f"cannot write the report {report}: {error.strerror}") from None
    return [
        *(f"P{''.join(f'{n} ' for n in x.nodes)}:{x.library}" for x in plan.claims),
        *(f"Itaking {len(x.nodes)} nodes of {name} as one part" for x in plan.claims),
        *(f"{'IW'[x.failed]}leaving {progress.printable(str(x))}" for x in plan.left),
    ]


def main() -> None:
    with (
        suppress(KeyboardInterrupt),  # Ctrl-C reaches the application too, which reports it.
        socket.socket(fileno=_SOCKET) as provider,
        tempfile.TemporaryDirectory(prefix="tilewright-") as scratch,
        warnings.catch_warnings(record=True) as caught,
    ):
        try:
            replies = _replies(Path(scratch))
        except Error as error:
            replies = [f"E{error}"]
        replies += [*(f"W{x.message}" for x in caught), "."]
        with suppress(ConnectionError):  # The application is gone.
            provider.sendall(b"".join(os.fsencode(x) + b"\0" for x in replies))
            provider.recv(1)
