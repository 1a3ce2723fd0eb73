"""A model's graphs, compiled, with the inputs that each step makes for them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, cast

import numpy as np

from tilewright import dtypes
from tilewright.compiler import driver
from tilewright.compiler.cache import cached
from tilewright.compiler.tuning_log import to_apply
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.llm import inputs
from tilewright.llm.config import Config
from tilewright.llm.folder import Graphs
from tilewright.llm.inputs import Part, Step, cache_entry
from tilewright.runtime.execution.state import State
from tilewright.runtime.module import Module
from tilewright.runtime.program.artifact import Artifact
from tilewright.target import parse_target
from tilewright.tools.shared_weights import with_shared_weights


class Network:
    def __init__(self, lib: Module) -> None:
        self.lib = lib
        made = inputs.MADE_FOR_EACH_STEP
        self._made = [
            (x.name, made[x.name], dtypes.to_numpy(x.dtype), len(x.shape))
            for x in lib.inputs
            if x.name in made
        ]
        self.given = {
            cache_entry(x.name) or x.name: x.name for x in lib.inputs if x.name not in made
        }
        """The other inputs, which come from the encoder, by their keys in what `run` is given."""

    def run(
        self, step: Step, given: Mapping[str, Array], state: State | None = None
    ) -> list[Array]:
        feeds = {
            name: np.array(make(step), dtype, copy=None, ndmin=rank)
            for name, make, dtype, rank in self._made
        }
        for key, name in self.given.items():
            feeds[name] = given[key]
        return self.lib.run(feeds) if state is None else self.lib.run(feeds, state=state)


@dataclass(frozen=True)
class Networks:
    encoder: Network | None
    first: Network | None
    """Reads a sequence's first tokens, if the decoder cannot begin from an empty cache."""
    decoder: Network | None
    """Continues a cache. Without one, `first` reads the whole sequence again for each token."""
    chunk_size: int
    """The most tokens that the decoder takes in one run."""

    @property
    def reader(self) -> Network:
        """The one that gets a sequence's first token."""
        return cast(Network, self.first or self.decoder)

    @property
    def vocabulary_size(self) -> int | None:
        size = self.reader.lib.outputs[0].shape[-1]
        return size if isinstance(size, int) else None


def _as_for_steps(passes: Sequence[Any]) -> list[Any]:
    """Has the first tokens' graph store its weights as the decoder does, so both can share them."""
    return [replace(x, stepwise=True) if x.name == "tir-compress-weights" else x for x in passes]


def _compile(path: Path, part: Part, target: str, head_size: int | None) -> Module:
    """The cache's key is the file as it was exported, so a hit needs no edit and no compiler."""

    def build() -> Artifact:
        from tilewright.llm.graphs import prepare

        source, states = prepare(path, part, head_size)
        pipeline = _as_for_steps if part == "first" else None
        return driver.compile(cast(Any, source), target, states=states, pipeline=pipeline).artifact

    machine = parse_target(target)
    options = {"llm": [part, head_size], "target": asdict(machine)}
    return cached(path, options | {"tuning": to_apply(None, machine)}, build)


def _check_fit(networks: Networks, folder: Path) -> None:
    """Refuses graphs that need something which the others do not make."""
    made = {inputs.SOURCE_STATES, inputs.SOURCE_MASK} if networks.encoder else set[str]()
    for network in filter(None, (networks.first, networks.decoder)):
        states = network.lib.states if networks.first else ()
        needed = network.given | {cache_entry(x.name) or x.name: x.name for x in states}
        if missing := [name for key, name in needed.items() if key not in made]:
            raise Error(
                f"no graph in {folder} makes the input {missing[0]!r}; put encoder_model.onnx and "
                "decoder_model.onnx of the same export beside it"
            )
        made |= {cache_entry(x.name) or x.name for x in network.lib.outputs}


def compile_networks(
    folder: Path, graphs: Graphs, config: Config, target: str, chunk_size: int
) -> Networks:
    head_size = config.integer("head_size", "head_dim", least=1)

    def compiled(name: str, part: Part) -> Module:
        return _compile(folder / name, part, target, head_size)

    decoder, first = compiled(graphs.decoder, "next" if graphs.first else "decoder"), None
    shapes = {x.name: x.shape for x in decoder.inputs}
    if not decoder.states:
        decoder, first = None, decoder
    elif graphs.first or inputs.USE_CACHE in shapes:
        decoder = with_shared_weights(decoder)
        first = with_shared_weights(compiled(graphs.first or graphs.decoder, "first"))
    if any(shapes.get(name, ())[-1:] == (1,) for name in inputs.TOKENS):
        chunk_size = 1
    encoder = compiled(graphs.encoder, "encoder") if graphs.encoder else None
    parts = [None if lib is None else Network(lib) for lib in (encoder, first, decoder)]
    networks = Networks(parts[0], parts[1], parts[2], chunk_size)
    _check_fit(networks, folder)
    return networks
