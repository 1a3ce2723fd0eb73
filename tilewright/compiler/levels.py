"""Puts the code for several CPU levels together in one artifact, with one copy of the weights."""

import hashlib
from collections.abc import Callable, Set
from dataclasses import replace
from typing import cast

from xdsl.dialects.builtin import ModuleOp

from tilewright import progress
from tilewright.backends.fingerprints import ModelWeights, with_fingerprints
from tilewright.backends.llvm.codegen import generate
from tilewright.backends.program import Lowered, place_weights, write_program
from tilewright.dialects import relax, tir
from tilewright.dialects.attributes import within
from tilewright.dtypes import Array
from tilewright.passes.graph.folds import Constant, Folds
from tilewright.passes.weights.packing import StoredWeights
from tilewright.runtime.files import plain
from tilewright.runtime.host.features import best_level
from tilewright.runtime.program.artifact import Artifact, Level, Levels
from tilewright.runtime.program.program import Program, WeightInfo
from tilewright.target import Target


def has_integer_products(module: ModuleOp) -> bool:
    products = (op for op in within(module) if isinstance(op, relax.MatmulOp | relax.ConvOp))
    return any(
        relax.dtype_of(op.result) == "int32" or op.options.get("optional_bytes") for op in products
    )


class LevelsBuilder:
    """The levels' passes must run under `folds.recording()`."""

    def __init__(self) -> None:
        self.folds = Folds()
        self._levels: list[tuple[Target, Artifact, list[Constant]]] = []
        self._kernels: list[tir.Kernel] = []

    def add(self, target: Target, module: ModuleOp) -> None:
        """Takes the lowered module of the best level that has not been added."""
        lowered = write_program(module, f"tw_level{len(self._levels)}")
        self._kernels += lowered.kernels
        self._levels.append((target, _code(lowered, target), self._constants(lowered)))

    def finish(
        self,
        text: str,
        lower: Callable[[ModuleOp, Target], None],
        model: ModelWeights,
        read: Set[str],
    ) -> Artifact:
        """`lower` applies passes that fold nothing."""
        progress.step("choosing the weights to store")
        stored = StoredWeights(self.folds, [constants for _, _, constants in self._levels])
        places = {constant: index for index, constant in enumerate(stored.handles)}
        levels: list[Level] = []
        for index, (target, artifact, constants) in enumerate(self._levels):
            packing, outputs = None, [x for x in constants if x not in places]
            if outputs:
                lower(module := stored.packing(outputs), target)
                lowered = write_program(module, f"tw_packing{index}")
                code = replace(_code(lowered, target), source="", work=())
                packing = Level(code, tuple(places[x] for x in self._constants(lowered)))
            sources = places | {constant: ~n for n, constant in enumerate(outputs)}
            levels.append(Level(artifact, tuple(sources[x] for x in constants), packing))
        model.pin(stored.packed())
        infos, arrays = self._named(stored, model, read)
        return best_level(Levels(text, infos, tuple(levels)), arrays)

    def _constants(self, lowered: Lowered) -> list[Constant]:
        return [self.folds.constant(x, cast(Array, x.array)) for x in lowered.handles]

    def _named(
        self, stored: StoredWeights, model: ModelWeights, read: Set[str]
    ) -> tuple[tuple[WeightInfo, ...], tuple[Array, ...]]:
        """The stored weights, with a fingerprint of every level's code where they need one."""
        names, handles = tir.Names(), tuple(stored.handles.values())
        infos = tuple(
            WeightInfo(
                names.fresh(weight.name or "constant", "."),
                tensor.dtype,
                cast(tuple[int, ...], tensor.shape),
            )
            for weight, tensor in stored.handles
        )
        code = hashlib.sha256()
        for _, artifact, _ in self._levels:
            code.update(artifact.source.encode() + plain.dumps(artifact.program))
        lowered = Lowered(Program((), (), infos, (), 0), tuple(self._kernels), handles)
        whole = replace(
            self._levels[0][1],
            program=lowered.program,
            source=code.hexdigest(),
            weights=place_weights(lowered),
        )
        whole = with_fingerprints(whole, lowered, model, read)
        return whole.program.weights, tuple(whole.weights)


def _code(lowered: Lowered, target: Target) -> Artifact:
    """An artifact without weights."""
    progress.step("generating code")
    return generate(replace(lowered, handles=()), target)
