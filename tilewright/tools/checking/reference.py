"""ONNX Runtime, as a second opinion. Nothing that Tilewright compiles depends on it."""

import copy
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx
from google.protobuf.message import Message

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.frontend.model.loading import Source
from tilewright.onnx_files.external_data import data_file


def onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A check needs no network.
    return import_extra("onnxruntime", "check", "checking a model needs ONNX Runtime")


def _locations(message: Message) -> Iterator[onnx.StringStringEntryProto]:
    """The entries that name a file of external data, at any depth."""
    if not isinstance(message, onnx.TensorProto):
        for field, value in message.ListFields():
            if field.message_type:
                for item in [value] if isinstance(value, Message) else value:
                    yield from _locations(item)
    elif message.data_location == onnx.TensorProto.EXTERNAL:
        yield from (entry for entry in message.external_data if entry.key == "location")


def _without_links(model: onnx.ModelProto, path: Path) -> tuple[onnx.ModelProto, str]:
    """A folder that contains all the external data, and the model with paths relative to it.

    For a model given as bytes, ONNX Runtime follows no link out of the folder, as Hugging Face's
    cache has. It reads unused tensors too, so their paths are also checked, by `data_file`.
    """
    files = {x: data_file(path, os.fsdecode(x)) for x in {x.value for x in _locations(model)}}
    own = os.path.realpath(path.parent)
    if (folder := os.path.commonpath([own, *files.values()])) != own:
        model = copy.deepcopy(model)
        for entry in _locations(model):
            entry.value = os.path.relpath(files[entry.value], folder)
    return model, folder


@contextmanager
def _session(source: Source) -> Generator[Any]:
    """A session with graph optimizations off, so that it runs the nodes as written."""
    ort = onnx_runtime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    try:
        model = source.model
        if source.path is not None:
            model, folder = _without_links(model, source.path)
            key = "session.model_external_initializers_file_folder_path"
            options.add_session_config_entry(key, folder)
        yield ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:  # Its errors have no base class of their own.
        reason = " ".join(str(error).split())
        raise Error(
            f"ONNX Runtime cannot run the model, so nothing was compared: {reason}"
        ) from None


def output_types(source: Source) -> dict[str, str]:
    """Each output's type, as in `seq(tensor(float))`."""
    with _session(source) as session:
        return {x.name: x.type for x in session.get_outputs()}


def reference_outputs(source: Source, feeds: Mapping[str, Array]) -> dict[str, object]:
    names = [output.name for output in source.model.graph.output]
    with _session(source) as session:
        return dict(zip(names, session.run(names, dict(feeds))))
