"""The one generated C file of an exported library: `struct twi_tables` for its program."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilewright import dtypes
from tilewright.runtime.files.archive import Extent
from tilewright.runtime.files.problems import version_of
from tilewright.runtime.host.weight_blocks import weight_offsets
from tilewright.runtime.program.artifact import Artifact, Level
from tilewright.runtime.program.program import Function, Program, StateInfo, TensorInfo, first_size

_TYPE_CODES = {
    **dict.fromkeys(dtypes.SIGNED, "kDLInt"),
    **dict.fromkeys(dtypes.UNSIGNED, "kDLUInt"),
    **dict.fromkeys(dtypes.FLOATS, "kDLFloat"),
    "bfloat16": "kDLBfloat",
    "bool": "kDLBool",
}
# A question mark could start a trigraph.
_PLAIN_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


_DECLARATIONS = """#include "internal.h"

extern twi_get_pool pool_state __asm__("tw_pool");
extern twi_launch tw_launch;
extern twi_reserve tw_reserve;
extern twi_release tw_release;
extern twi_gpu_open tw_gpu_open;
extern twi_gpu_close tw_gpu_close;
extern twi_gpu_poll tw_gpu_poll;
extern const unsigned char twi_archive[], twi_cubin[], twi_ptx[];
"""


def tables_source(artifact: Artifact, weights: Extent | None) -> str:
    """`weights` is where they lie in the archive, which the symbol `twi_archive` marks."""
    weights = weights or Extent(offset=-1, size=0, crc=0)
    entries: dict[str, str] = {}

    def level_tables(level: Level) -> str:
        fields = _fields(level.artifact, entries) | {
            "version": version_of(artifact),
            "weights_size": weight_offsets(level.artifact.stored)[-1],
            "weights_crc": f"{weights.crc}u",
            "sources": _array("int32_t", map(str, level.sources)),
            "packing": level_tables(level.packing) if level.packing else "NULL",
        }
        return f"&(const struct twi_tables){_record(fields)}"

    if levels := artifact.levels:  # The outer tables have the stored weights, and no code.
        program = Program((), (), levels.weights, (), 0)
        machine = replace(artifact.machine, target=levels.target, features=())
        each = _array("struct twi_tables *const", [*map(level_tables, levels.each), "NULL"])
        fields = _fields(replace(artifact, program=program, machine=machine), entries)
        fields["levels"] = each
    else:
        fields = _fields(artifact, entries)
    fields |= {
        "version": version_of(artifact),
        "archive": "twi_archive",
        "weights_offset": weights.offset,
        "weights_size": weights.size,
        "weights_crc": f"{weights.crc}u",
    }
    lines = [f"extern twi_entry {name} __asm__({c_string(x)});" for x, name in entries.items()]
    tables = f"const struct twi_tables tw_model_tables = {_record(fields)};\n"
    return "\n".join([_DECLARATIONS, *lines, tables])


def _fields(artifact: Artifact, entries: dict[str, str]) -> dict[str, object]:
    """Those that describe the code. `entries` collects a name in C for each symbol they use."""
    program, machine = artifact.program, artifact.machine
    places = [
        f"{{{c_string(weight.name)}, {offset}}}"
        for weight, offset in zip(program.weights, weight_offsets(program.weights))
    ]
    support = {"pool": "{pool_state, tw_launch, tw_reserve, tw_release}"}
    if machine.gpu:
        gpu = f"{int(machine.gpu[3:])}, twi_cubin, twi_ptx, tw_gpu_open, tw_gpu_close, tw_gpu_poll"
        support = {"gpu": f"&(const struct twi_gpu_tables){{{gpu}}}"}
    messages = [c_strings(pieces or ("",)) for pieces in program.errors]
    return {
        "target": c_string(machine.target),
        "features": c_strings(machine.features),
        **support,
        "num_functions": len(program.functions),
        "num_weights": len(places),
        "num_storages": program.storages,
        "functions": _array(
            "struct twi_function", [_function(x, entries) for x in program.functions]
        ),
        "states": _array("struct twi_states", map(_states, program.functions)),
        "messages": _array("char *const *const", messages),
        "weights": _array("struct twi_weight", places),
    }


def _record(fields: Mapping[str, object]) -> str:
    return "{\n" + "".join(f"  .{name} = {value},\n" for name, value in fields.items()) + "}"


def c_string(text: str) -> str:
    """A C literal. Names come from the model, and must never be taken for code."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN_BYTES else f"\\{b:03o}" for b in data) + '"'


def _array(element: str, items: Iterable[str]) -> str:
    """C has no empty arrays, so an empty one gets an element of zeros."""
    return f"(const {element}[]){{{', '.join(items) or 0}}}"


def c_strings(texts: Sequence[str]) -> str:
    return _array("char *const", [*map(c_string, texts), "NULL"])


def _tensor(info: TensorInfo | StateInfo) -> str:
    dtype = f"{{{_TYPE_CODES[info.dtype]}, {8 * dtypes.itemsize(info.dtype)}, 1}}"
    shape = _array("int64_t", (str(size if isinstance(size, int) else -1) for size in info.shape))
    return f"{{{c_string(info.name)}, {dtype}, {len(info.shape)}, {shape}}}"


def _states(function: Function) -> str:
    rooms, infos = [x.room for x in function.states], list[str]()
    for info in function.states:
        sizes = (first_size(function, info, axis) for axis in range(len(info.shape)))
        pairs = ((-1, size) if isinstance(size, int) else size for size in sizes)
        first = _array("struct twi_first_size", (f"{{{a}, {b}}}" for a, b in pairs))
        axis, group = (
            -1 if info.axis is None else info.axis,
            rooms.index(info.room) if info.room else -1,
        )
        infos.append(f"{{{_tensor(info)}, {axis}, {group}, {first}}}")
    return f"{{{len(infos)}, {_array('struct twi_state_info', infos)}}}"


def _function(function: Function, entries: dict[str, str]) -> str:
    symbols = (function.symbol, function.shapes_symbol)
    fields = (
        c_string(function.name),
        *(entries.setdefault(symbol, f"entry{len(entries)}") for symbol in symbols),
        str(len(function.inputs)),
        str(len(function.outputs)),
        _array("tw_tensor_info", map(_tensor, function.inputs)),
        _array("tw_tensor_info", map(_tensor, function.outputs)),
        _array("bool", (str(int(info.written)) for info in function.inputs)),
    )
    return f"{{{', '.join(fields)}}}"
