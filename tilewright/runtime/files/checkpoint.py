"""Find and read the shards of a folder of weights."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.onnx_files.external_data import OutsideError, data_file
from tilewright.runtime.files.contents import Contents
from tilewright.runtime.files.weights import file_contents, read_safetensors, read_tvm_shard

# In order of preference. The second is what older releases of TVM called the first.
_INDEXES = ("tensor-cache.json", "ndarray-cache.json", "*.safetensors.index.json")


def read_checkpoint(path: Path) -> Iterator[tuple[str, Array]]:
    """`path` is a folder, the JSON index in one, or one safetensors file.

    It reads one shard at a time, so a checkpoint for a GPU need not fit in the host's memory.
    """
    names: set[str] = set()
    for shard in _shards(path):
        if repeated := names & shard.keys():
            raise Error(
                f"cannot load {path}: two of its files hold {min(repeated)!r}; "
                "pass the path of the file that you want"
            )
        names.update(shard)
        yield from shard.items()
        shard.clear()


def _shards(path: Path) -> Iterator[dict[str, Array]]:
    if not path.is_dir():
        is_index = path.suffix.lower() == ".json"
        return _indexed(path) if is_index else iter([_read(path, read_safetensors)])
    for pattern in _INDEXES:
        if indexes := _visible(path, pattern):
            return (shard for index in indexes for shard in _indexed(index))
    if files := _visible(path, "*.safetensors"):
        return (_read(file, read_safetensors) for file in files)
    raise Error(
        f"cannot load {path}: it has no *.safetensors and no {_INDEXES[0]}; "
        "pass the folder that does"
    )


def _visible(folder: Path, pattern: str) -> list[Path]:
    """An archive made on macOS has a ._NAME of metadata beside each file."""
    return sorted(path for path in folder.glob(pattern) if not path.name.startswith("."))


def _indexed(path: Path) -> Iterator[dict[str, Array]]:
    index = _read(path, _parse_index)
    try:
        if "weight_map" in index:
            yield from _mapped(path, index["weight_map"])
        else:
            for shard in index["records"]:
                yield _read(_beside(path, shard["dataPath"]), partial(read_tvm_shard, shard))
    except (AttributeError, KeyError, TypeError) as error:
        raise Error(
            f"cannot load {path}: it is not a well-formed index of tensors ({error!r}); "
            "write or download it again"
        ) from None


def _parse_index(data: Contents) -> Any:
    try:
        return json.loads(bytes(data[:]))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"it is not JSON ({error})") from None


def _mapped(index: Path, files: dict[str, str]) -> Iterator[dict[str, Array]]:
    for file in dict.fromkeys(files.values()):
        shard = _read(_beside(index, file), read_safetensors)
        names = [name for name, holder in files.items() if holder == file]
        if missing := [name for name in names if name not in shard]:
            raise Error(
                f"cannot load {index}: it puts {missing[0]!r} in {file}, which lacks it; "
                "write or download them again"
            )
        yield {name: shard[name] for name in names}


def _beside(index: Path, name: str) -> Path:
    try:
        data_file(index, name)
    except (OutsideError, ValueError) as error:  # The second is for a name with a null byte.
        raise Error(f"cannot load {index}: {error}") from None
    return index.parent / name  # Messages show this, and not the name of a cache's blob.


def _read(path: Path, parse: Callable[[Contents], Any]) -> Any:
    try:
        return parse(file_contents(path))
    except OSError as error:
        raise Error(f"cannot load {path}: {error.strerror}") from None
    except ValueError as error:
        raise Error(f"cannot load {path}: {error}") from None
