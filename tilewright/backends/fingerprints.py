"""Marks the weights that are right only for this code, so that the runtime can refuse others.

Generated code contains numbers from the model, such as a norm's epsilon, and choices that followed
from a weight's values. Another model's weights could have the same shapes and still give wrong
results. So a weight gets a fingerprint, which is a digest of all the code, unless the code is
right for any values of that weight.
"""

import hashlib
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import replace

import numpy as np
from xdsl.dialects.builtin import ModuleOp

from tilewright import dtypes
from tilewright.backends.program import Lowered
from tilewright.dialects import relax, tir
from tilewright.dialects.attributes import within
from tilewright.runtime.files import plain
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.program.program import CODE_MARK, WeightInfo


class ModelWeights:
    """The constants of a model as it was imported."""

    def __init__(self, module: ModuleOp, read: Set[str]) -> None:
        """`read` has the names of the constants whose values the importer looked at."""
        uses = Counter[str]()
        self.large: set[str] = set()
        """The constants that are not scalars. Only these link weights into a group."""
        self._may_shape_code = set(read)
        for op in within(module):
            if isinstance(op, relax.ConstantOp):
                name, tensor = op.value.data.name, relax.tensor_of(op.result)
                uses[name] += op.result.uses.get_length()
                if name and tensor.size != 1:
                    self.large.add(name)
                # An integer weight's range can decide which instruction is used. A float weight's
                # values can remove a use, as in adding zeros, which matters if it has another use.
                if uses[name] > 1 or tensor.dtype not in dtypes.FLOATS:
                    self._may_shape_code.add(name)
        self._names = set(uses)

    def pin(self, names: Set[str]) -> None:
        """Makes weights irreplaceable, since the code depends on what was folded from them."""
        self._names -= names

    def is_replaceable(self, name: str, read: Set[str]) -> bool:
        """Whether the code is right for any values of a weight, given what the compiler `read`."""
        return name in self._names and not (name in read and name in self._may_shape_code)


def _groups(sources: Sequence[Set[str]]) -> list[int]:
    """Each weight's group. Weights are in one group if a chain of shared sources links them."""
    parents = list(range(len(sources)))
    first_users: dict[str, int] = {}

    def root(index: int) -> int:
        while parents[index] != index:
            index = parents[index]
        return index

    for index, names in enumerate(sources):
        for name in names:
            low, high = sorted((root(index), root(first_users.setdefault(name, index))))
            parents[high] = low
    return list(map(root, range(len(sources))))


def _holds_numbers(kernel: tir.Kernel) -> bool:
    """Whether a kernel has a float constant, which may be from the model. A sum's 0 is not."""
    values = (x for step in tir.stmt.walk(kernel.body) for x in tir.stmt.values(step))
    floats = (x for x in tir.expr.walk(*values) if x.dtype in dtypes.FLOATS)
    return any(  # A kernel that layers share gets its constants as bits.
        (isinstance(x, tir.Const) and x.value != 0)
        or (isinstance(x, tir.Apply) and x.op == "bitcast")
        for x in floats
    )


def with_fingerprints(
    artifact: Artifact, lowered: Lowered, model: ModelWeights, read: Set[str]
) -> Artifact:
    """`read` has the names of the constants whose values the importer or a pass looked at."""
    program = artifact.program
    code = hashlib.sha256(artifact.source.encode() + plain.dumps(program)).hexdigest()

    def fingerprint(group: int) -> str:
        return hashlib.blake2b(f"{code}{group}".encode(), digest_size=6).hexdigest()

    groups = _groups([handle.origins & model.large for handle in lowered.handles])
    sizes = Counter(groups)
    infos = [
        info
        if sizes[group] == 1 and model.is_replaceable(handle.name, read)
        else replace(info, layout=fingerprint(group))
        for info, handle, group in zip(program.weights, lowered.handles, groups, strict=True)
    ]
    arrays = tuple(artifact.weights)
    unbound = not any(info.layout for info in infos)
    absorbed = read - {handle.name for handle in lowered.handles if handle.name}
    # If no weight has a fingerprint but the code has the model's numbers, an empty one carries it.
    if unbound and (absorbed or (infos and any(map(_holds_numbers, lowered.kernels)))):
        infos.append(WeightInfo(CODE_MARK, "uint8", (0,), fingerprint(len(infos))))
        arrays += (np.zeros(0, np.uint8),)
    return replace(artifact, program=replace(program, weights=tuple(infos)), weights=arrays)
