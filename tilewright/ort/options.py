"""ONNX Runtime's options for a session, for a run and for the process."""

import logging
from dataclasses import dataclass, field
from enum import IntEnum

from tilewright.errors import Error
from tilewright.runtime.arguments import text, whole

# Python's level for each of ONNX Runtime's severities.
_LEVELS = (logging.DEBUG, logging.INFO, logging.WARNING, logging.ERROR, logging.CRITICAL)


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _MissingEntryError(Error, RuntimeError):
    """Programs that were written for ONNX Runtime catch `RuntimeError` here."""


def _entry(entries: dict[str, str], key: str) -> str:
    if key not in entries:
        raise _MissingEntryError(f"the options have no entry {key!r}; add it first")
    return entries[key]


def _size(value: int) -> int:
    if (size := whole(value, "a dimension's size")) < 0:
        raise Error(f"a dimension cannot have the size {size}; use 0 or more")
    return size


@dataclass(eq=False)
class SessionOptions:
    """Only `intra_op_num_threads` and the overrides of dimensions have an effect."""

    intra_op_num_threads: int = 0
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    execution_order: ExecutionOrder = ExecutionOrder.DEFAULT
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena: bool = True
    enable_mem_pattern: bool = True
    enable_mem_reuse: bool = True
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    use_deterministic_compute: bool = False
    use_per_session_threads: bool = True
    sizes_by_name: dict[str, int] = field(default_factory=dict[str, int])
    sizes_by_denotation: dict[str, int] = field(default_factory=dict[str, int])
    """Its keys are in lower case, since ONNX Runtime ignores a denotation's case."""
    _entries: dict[str, str] = field(default_factory=dict[str, str])

    def add_session_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_session_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)

    def add_free_dimension_override_by_name(self, name: str, size: int) -> None:
        """Compile with this size for every input dimension of this name."""
        self.sizes_by_name[text(name, "a dimension's name")] = _size(size)

    def add_free_dimension_override_by_denotation(self, denotation: str, size: int) -> None:
        self.sizes_by_denotation[text(denotation, "a denotation").lower()] = _size(size)


@dataclass(eq=False)
class RunOptions:
    """Only `terminate` has an effect."""

    terminate: bool = False
    """Any thread may set this, to stop the runs that have these options and refuse new ones."""
    log_severity_level: int = -1
    log_verbosity_level: int = 0
    logid: str = ""
    only_execute_path_to_fetches: bool = False
    _entries: dict[str, str] = field(default_factory=dict[str, str])

    def add_run_config_entry(self, key: str, value: str) -> None:
        self._entries[key] = value

    def get_run_config_entry(self, key: str) -> str:
        return _entry(self._entries, key)


def set_default_logger_severity(severity: int) -> None:
    """Sets the level of the logger `tilewright`."""
    if whole(severity, "a severity") not in range(len(_LEVELS)):
        raise Error(f"there is no severity {severity}; use 0 (verbose) to 4 (fatal)")
    logging.getLogger("tilewright").setLevel(_LEVELS[severity])


def disable_telemetry_events() -> None:
    """There is nothing to turn off, since Tilewright has no telemetry."""
