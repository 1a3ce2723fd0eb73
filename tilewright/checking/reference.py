"""ONNX Runtime, as a second opinion. Nothing that Tilewright compiles depends on it."""

import os
from collections.abc import Mapping
from typing import Any

from tilewright.dtypes import Array
from tilewright.errors import Error
from tilewright.extras import import_extra
from tilewright.frontend.loading import Source


def onnx_runtime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # A check needs no network.
    return import_extra("onnxruntime", "check", "checking a model needs ONNX Runtime")


def reference_outputs(source: Source, feeds: Mapping[str, Array]) -> dict[str, object]:
    """With its graph optimizations off, so that it runs the nodes as they are written."""
    ort = onnx_runtime()
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if source.folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, str(source.folder.absolute()))
    names = [output.name for output in source.model.graph.output]
    try:
        data = source.model.SerializeToString()
        session = ort.InferenceSession(data, options, ["CPUExecutionProvider"])
        return dict(zip(names, session.run(names, dict(feeds))))
    except Exception as error:  # Its errors have no base class of their own.
        reason = " ".join(str(error).split())
        raise Error(
            f"ONNX Runtime cannot run the model, so nothing was compared: {reason}"
        ) from None
