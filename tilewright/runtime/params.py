"""Dictionaries of weights as bytes."""

import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from tilewright import dtypes
from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.runtime.files.paths import as_path
from tilewright.runtime.files.weights import (
    TVM_PARAMS_MAGIC,
    file_contents,
    read_safetensors,
    read_tvm_params,
)
from tilewright.runtime.host.memory import aligned_copy, as_aligned
from tilewright.runtime.tensors.tensor import Tensor, host_array


def save_param_dict(params: Mapping[Any, object]) -> bytes:
    """Named arrays or tensors, in the safetensors format."""
    import safetensors.numpy  # Imported late, since most processes never save weights.

    if not hasattr(params, "items"):
        raise Error(f"cannot save a {type(params).__name__}; pass a dictionary of named tensors")
    arrays: dict[str, Array] = {}
    for name, value in params.items():
        if not isinstance(name, str) or name == "__metadata__":
            raise Error(f"a saved weight cannot have the name {name!r}; give it another string")
        array = host_array(value, f"weight '{name}'")
        if array.dtype.name not in dtypes.ALL:
            raise Error(
                f"weight '{name}' has the element type {array.dtype}; convert it to one of "
                f"{', '.join(dtypes.ALL)}"
            )
        # safetensors takes an array's memory as it lies, whatever its strides.
        arrays[name] = np.asarray(array, order="C")
    return safetensors.numpy.save(arrays)  # pyright: ignore[reportUnknownMemberType]


def load_param_dict(saved: bytes | bytearray | str | os.PathLike[str]) -> dict[str, Tensor]:
    """Reads safetensors, or what apache-tvm's `save_param_dict` wrote, from bytes or a file."""
    # What is read from a file is in new memory already. The caller's bytes must be copied.
    own = as_aligned if isinstance(saved, str | os.PathLike) else aligned_copy
    return {name: Tensor(own(array)) for name, array in read_params(saved).items()}


def read_params(saved: bytes | bytearray | str | os.PathLike[str]) -> dict[str, Array]:
    """As `load_param_dict`, but the arrays may be views of `saved`."""
    is_path = isinstance(saved, str | os.PathLike)
    source = f"the parameters in {saved}" if is_path else "the parameters"
    try:
        data = file_contents(as_path(saved)) if is_path else memoryview(saved).cast("B")
    except OSError as error:
        raise Error(f"cannot load {source}: {error.strerror}") from None
    except TypeError:
        raise Error(f"saved parameters are bytes or a path, not {type(saved).__name__}") from None
    read = read_tvm_params if bytes(data[:8]) == TVM_PARAMS_MAGIC else read_safetensors
    try:
        return read(data)
    except ValueError as error:
        raise Error(f"cannot load {source}: {error}; pass what save_param_dict wrote") from None
