"""The process that compiles one graph for the provider's library. `native/worker.c` starts it.

Its arguments are the model's path, `model` or `subgraph`, `cached` or `afresh`, and then the name
and the value of each provider option. Descriptor 3 has the graph, and 4 its weights.

It replies on descriptor 5, a socket. Each reply is a letter, some text and a zero byte:

    P3 4 7 :PATH    nodes 3, 4 and 7 are a part, whose library is at this path
    OPATH           that part may need a variant, and this file is its graph's original
    I, W            a message to log, as information or as a warning
    E               an error, which the session fails with
    .               the end

The paths stay valid until the provider closes the socket.

To ask for a variant, the second argument is `variant`. Descriptor 3 then has a part's nodes and the
shapes of its inputs, as in `3 4 7 :(None,4,),(),`, and descriptor 4 has the original.
"""

import ast
import os
import socket
import sys
import tempfile
import warnings
from collections.abc import Callable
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
from tilewright.ort.provider.originals import (
    model_in_original,
    original_size,
    size_of,
    write_original,
)
from tilewright.ort.provider.plan import Claim, Plan
from tilewright.ort.provider.settings import Settings, parse_settings
from tilewright.runtime.files import plain
from tilewright.runtime.files.atomic import scratch_folder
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
    kind: str
    settings: Settings
    scratch: Path

    def __post_init__(self) -> None:
        self._digests = [file_digest(file).hex() for file in (self.model, self.weights)]
        self._key = {"graph": self._digests, "kind": self.kind, **self.settings.as_json()}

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

        before = cache.times_kept_out()
        with progress.working(f"compiling {self.name}"):
            plan = self._new_plan()
        if entry and cache.times_kept_out() == before:
            cache.store(entry, lambda path: path.write_bytes(plain.dumps(plan)))
        return self._located(plan, entry)

    def _new_plan(self) -> Plan:
        from tilewright.ort.provider.planning import check_shapes, compile_variant, make_plan

        text = os.pread(self.model.fileno(), size_of(self.model), 0)
        if self.kind == "variant":
            positions, shapes = text.decode().split(":")
            nodes = tuple(map(int, positions.split()))
            source = self._source(model_in_original(self.weights))
            artifact = compile_variant(source, self.settings, nodes, ast.literal_eval(shapes))
            return Plan((Claim(nodes, (), self._store(artifact, nodes), may_misfit=False),), ())
        source = self._source(text)
        if self.kind == "model":
            check_shapes(source, self.settings)
        return make_plan(source, self.settings, self.kind == "subgraph", self._store)

    def original(self, plan: Plan) -> Path | None:
        """The file that keeps the graph, if a part may need it and there is room for it."""
        with suppress(OSError):
            if any(x.may_misfit for x in plan.claims):
                entry = self._cached_original(sum(os.path.getsize(x.library) for x in plan.claims))
                return entry or self._temporary(partial(write_original, self.model, self.weights))
        return None

    def _cached_original(self, libraries_size: int) -> Path | None:
        """None if the cache has no room for it beside the libraries, which it must not evict."""
        entry = cache.entry_for(self._digests, cache.GRAPH)
        size = original_size(self.model, self.weights)
        with suppress(OSError):
            if entry and entry.stat().st_size == size:  # A power cut may have left it short.
                with suppress(OSError):  # The cache may be read-only.
                    os.utime(entry)
                return entry
        write = partial(write_original, self.model, self.weights)
        return entry if entry and cache.store(entry, write, size + libraries_size) else None

    @staticmethod
    def _located(plan: Plan, entry: Path | None) -> Plan:
        """A library in the cache goes by its name alone, so that the folder can be moved."""
        folder = entry.parent if entry else Path()
        claims = (replace(x, library=str(folder / x.library)) for x in plan.claims)
        return replace(plan, claims=tuple(claims))

    def _source(self, model: bytes) -> "Source":
        import onnx

        from tilewright.frontend.model.loading import Source

        data = MappedFile(self.weights) if size_of(self.weights) else b""
        weights = np.frombuffer(data, np.uint8)
        return Source(onnx.ModelProto.FromString(model), None, {"weights": weights})

    def _store(self, artifact: Artifact, nodes: tuple[int, ...]) -> str:
        check_machine(artifact.machine)
        write = partial(link, artifact, cc=None, with_interface=False)
        entry = cache.entry_for({**self._key, "nodes": nodes}, cache.LIBRARY)
        if entry and cache.store(entry, write, sum(x.nbytes for x in artifact.weights)):
            return entry.name
        cache.keep_out()
        return str(self._temporary(write))

    def _temporary(self, write: Callable[[Path], object]) -> Path:
        write(path := Path(tempfile.mkdtemp(dir=self.scratch)) / "file")
        return path


def _replies(scratch: Path) -> list[str]:
    path, kind, mode, *words = sys.argv[1:]
    options = dict(zip(words[::2], words[1::2], strict=True))
    with open(_MODEL, "rb") as model, open(_WEIGHTS, "rb") as weights:
        settings, name = parse_settings(options), Path(path).name or "a model"
        request = _Request(model, weights, name, kind, settings, scratch)
        plan = request.plan(afresh=mode == "afresh")
        original = request.original(plan)
    if kind == "variant":
        return [f"P:{plan.claims[0].library}"]
    if report := options.get("report"):
        try:
            with open(report, "ab") as file:
                file.write(plain.dumps(plan).strip() + b"\n")
        except OSError as error:
            raise Error(f"cannot write the report {report}: {error.strerror}") from None
    parts: list[str] = []
    for claim in plan.claims:
        parts.append(f"P{''.join(f'{n} ' for n in claim.nodes)}:{claim.library}")
        if original and claim.may_misfit:
            parts.append(f"O{original}")
    return [
        *parts,
        *(f"Itaking {len(x.nodes)} nodes of {name} as one part" for x in plan.claims),
        *(f"{'IW'[x.failed]}leaving {progress.printable(str(x))}" for x in plan.left),
    ]


def main() -> None:
    with (
        suppress(KeyboardInterrupt),  # Ctrl-C reaches the application too, which reports it.
        socket.socket(fileno=_SOCKET) as provider,
        scratch_folder(Path(tempfile.gettempdir())) as scratch,
        warnings.catch_warnings(record=True) as caught,
    ):
        try:
            replies = _replies(scratch)
        except Error as error:
            replies = [f"E{error}"]
        replies += [*(f"W{x.message}" for x in caught), "."]
        with suppress(ConnectionError):  # The application is gone.
            provider.sendall(b"".join(os.fsencode(x) + b"\0" for x in replies))
            provider.recv(1)
