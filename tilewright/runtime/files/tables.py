"""The one generated C file of an exported library: `struct twi_tables` for its program."""

from collections.abc import Iterable, Sequence

from tilewright import dtypes
from tilewright.runtime.files.archive import Extent, weight_offsets
from tilewright.runtime.files.problems import version_of
from tilewright.runtime.program.artifact import Artifact
from tilewright.runtime.program.program import Function, TensorInfo

_TYPE_CODES = {
    **dict.fromkeys(dtypes.SIGNED, "kDLInt"),
    **dict.fromkeys(dtypes.UNSIGNED, "kDLUInt"),
    **dict.fromkeys(dtypes.FLOATS, "kDLFloat"),
    "bfloat16": "kDLBfloat",
    "bool": "kDLBool",
}
# A question mark could start a trigraph.
_PLAIN_BYTES = frozenset(range(0x20, 0x7F)) - frozenset(b'"\\?')


def tables_source(artifact: Artifact, weights: Extent | None) -> str:
    """`weights` is where they lie in the archive, which the symbol `twi_archive` marks."""
    program = artifact.program
    entries = [
        f"extern twi_entry {prefix}{index} __asm__({c_string(symbol)});"
        for index, function in enumerate(program.functions)
        for prefix, symbol in (("run", function.symbol), ("shapes", function.shapes_symbol))
    ]
    functions = [_function(index, function) for index, function in enumerate(program.functions)]
    messages = [_strings(pieces or ("",)) for pieces in program.errors]
    places = [
        f"{{{c_string(weight.name)}, {offset}}}"
        for weight, offset in zip(program.weights, weight_offsets(program.weights))
    ]
    weights = weights or Extent(offset=-1, size=0, crc=0)
    declarations = "\n".join(entries)
    support = ".pool = {pool_state, tw_launch, tw_reserve, tw_release}"
    if gpu := artifact.machine.gpu:
        fields = f"{int(gpu[3:])}, twi_cubin, twi_ptx, tw_gpu_open, tw_gpu_close, tw_gpu_poll"
        support = f".gpu = &(const struct twi_gpu_tables){{{fields}}}"
    return f"""#include "internal.h"

{declarations}
extern twi_get_pool pool_state __asm__("tw_pool");
extern twi_launch tw_launch;
extern twi_reserve tw_reserve;
extern twi_release tw_release;
extern twi_gpu_open tw_gpu_open;
extern twi_gpu_close tw_gpu_close;
extern twi_gpu_poll tw_gpu_poll;
extern const unsigned char twi_archive[], twi_cubin[], twi_ptx[];

const struct twi_tables tw_model_tables = {{
  .version = {version_of(artifact)},
  .target = {c_string(artifact.machine.target)},
  .features = {_strings(artifact.machine.features)},
  {support},
  .num_functions = {len(functions)},
  .num_weights = {len(places)},
  .num_storages = {program.storages},
  .functions = {_array("struct twi_function", functions)},
  .messages = {_array("char *const *const", messages)},
  .weights = {_array("struct twi_weight", places)},
  .archive = twi_archive,
  .weights_offset = {weights.offset},
  .weights_size = {weights.size},
  .weights_crc = {weights.crc}u,
}};
"""


def c_string(text: str) -> str:
    """A C literal. Names come from the model, and must never be taken for code."""
    data = text.encode(errors="backslashreplace")
    return '"' + "".join(chr(b) if b in _PLAIN_BYTES else f"\\{b:03o}" for b in data) + '"'


def _array(element: str, items: Iterable[str]) -> str:
    """C has no empty arrays, so an empty one gets an element of zeros."""
    return f"(const {element}[]){{{', '.join(items) or 0}}}"


def _strings(texts: Sequence[str]) -> str:
    return _array("char *const", [*map(c_string, texts), "NULL"])


def _tensor(info: TensorInfo) -> str:
    dtype = f"{{{_TYPE_CODES[info.dtype]}, {8 * dtypes.itemsize(info.dtype)}, 1}}"
    shape = _array("int64_t", (str(size if isinstance(size, int) else -1) for size in info.shape))
    return f"{{{c_string(info.name)}, {dtype}, {len(info.shape)}, {shape}}}"


def _function(index: int, function: Function) -> str:
    fields = (
        c_string(function.name),
        f"run{index}",
        f"shapes{index}",
        str(len(function.inputs)),
        str(len(function.outputs)),
        _array("tw_tensor_info", map(_tensor, function.inputs)),
        _array("tw_tensor_info", map(_tensor, function.outputs)),
        _array("bool", (str(int(info.written)) for info in function.inputs)),
    )
    return f"{{{', '.join(fields)}}}"
