"""The tuning log: JSON Lines that say which schedule choices were tried and which to apply.

The compile cache's key includes the choices, so this module must not import the passes or xDSL.
"""

import json
import math
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from time import time as now
from typing import Any, Literal, TypeAlias, cast, get_args

from tilewright.errors import Error
from tilewright.runtime.files.paths import as_path
from tilewright.target import Target, with_dot_products

VARIABLE = "TILEWRIGHT_TUNING_LOG"
VERSION = 1
# Fields of a target that decide no choice. The kernels that they change have digests of their own.
_IRRELEVANT = ("text", "jit", "strassen", "tf32", "bfloat16", "levels")
# Fields of a CPU on which a record's timings depend, but not whether its choices are valid.
_CONDITIONS = ("cores", "l2_bytes")
_MARK = "tilewright_tuning"
_START = f'{{"{_MARK}"'

Config: TypeAlias = dict[str, Any]
"""All of one kernel's choices, by name, as JSON."""
Status: TypeAlias = Literal["timed", "checked", "failed", "kept", "dropped"]


@dataclass(frozen=True)
class Record:
    kernel: str
    """A digest of the kernel's buffers, loops and arithmetic."""
    target: dict[str, Any]
    choices: Config
    status: Status
    ratio: float | None = None
    """The time with these choices divided by the default's, measured alternately."""
    seconds: float | None = None
    name: str = ""
    dims: dict[str, int] = field(default_factory=dict[str, int])
    note: str = ""
    time: float = field(default_factory=now)


def identity(target: Target) -> dict[str, Any]:
    """The properties of a target that a record must match, however the target was written."""
    if target.gpu:
        return {"gpu": target.gpu, "cores": target.cores} | ({"tf32": True} if target.tf32 else {})
    fields = {name: value for name, value in asdict(target).items() if name != "gpu"}
    return _matched(fields) | {"features": ",".join(target.features)}


def _matched(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in fields.items() if name not in _IRRELEVANT}


def config_key(config: Config) -> str:
    return json.dumps(config, sort_keys=True)


def warn(message: str) -> None:
    warnings.warn(message, stacklevel=2)


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < math.inf


def _record(value: object) -> Record:
    """Checks one record. Unknown fields are ignored, so that later releases can add fields."""
    fields = cast(dict[str, Any], value) if isinstance(value, dict) else {}
    if _MARK not in fields:
        raise ValueError("it is no record")
    if fields[_MARK] != VERSION:
        raise ValueError(f"it has version {fields[_MARK]!r}, not {VERSION}")
    ratio = fields.get("ratio")
    sound = {
        "kernel": isinstance(fields.get("kernel"), str),
        "target": isinstance(fields.get("target"), dict),
        "choices": isinstance(fields.get("choices"), dict),
        "status": fields.get("status") in get_args(Status),
        "ratio": _is_number(ratio) or (not ratio and fields.get("status") not in ("timed", "kept")),
        "time": _is_number(fields.get("time")),
    }
    if unsound := [name for name in sound if not sound[name]]:
        raise ValueError(f"its {unsound[0]!r} is missing or invalid")
    fields["target"] = _matched(fields["target"])
    return Record(**{name: fields[name] for name in Record.__annotations__ if name in fields})


def _pieces(line: str) -> Iterator[str]:
    """Splits a line into records. `cat a b` puts two on one line if `a` lacks its last newline."""
    first, *others = line.replace("\ufeff", "").replace("\0", "").split(_START)
    return filter(None, (piece.strip() for piece in (first, *(_START + x for x in others))))


def _is_torn(piece: str) -> bool:
    """Whether this is a record that was cut short by a killed writer, which needs no warning."""
    return piece.startswith(_START[: len(piece)]) and piece.count("{") > piece.count("}")


def read(path: Path) -> list[Record]:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise Error(
            f"cannot read the tuning log {path}: {error.strerror}; `tilewright tune` writes one"
        ) from None
    text = data.decode("utf-8-sig", "replace")
    if text.lstrip()[:1] not in ("", "{") and f'"{_MARK}"' not in text:
        raise Error(f"{path} is not a tuning log, which is JSON Lines in UTF-8; name another file")
    records: list[Record] = []
    problems: list[str] = []
    for number, line in enumerate(text.split("\n"), 1):
        for piece in _pieces(line):
            try:
                records.append(_record(json.loads(piece)))
            except (json.JSONDecodeError, RecursionError):
                if not _is_torn(piece):
                    problems.append(f"line {number}: it is not JSON")
            except ValueError as error:
                problems.append(f"line {number}: {error}")
    if problems and not records and f'"{_MARK}"' not in text:
        raise Error(f"{path} is not a tuning log ({problems[0]}); name another file")
    if problems:
        more = f", and {len(problems) - 1} more" if problems[1:] else ""
        warn(f"skipped part of the tuning log {path}: {problems[0]}{more}")
    return records


def append(path: Path, records: Iterable[Record]) -> None:
    """Appends the records in one write, so that several processes can share a log."""
    text = "".join(json.dumps({_MARK: VERSION} | asdict(record)) + "\n" for record in records)
    try:
        with path.open("a+b", buffering=0) as file:
            size = os.fstat(file.fileno()).st_size
            torn = bool(text) and size > 0 and os.pread(file.fileno(), 1, size - 1) != b"\n"
            data = b"\n" * torn + text.encode()
            while data:  # A full disk takes a part, and reports the error only at the next write.
                data = data[file.write(data) :]
    except OSError as error:
        raise Error(
            f"cannot write the tuning log {path}: {error.strerror}; name another file"
        ) from None


def winners(records: Iterable[Record], target: Target) -> dict[str, list[Config]]:
    """For each kernel, the choices whose latest verdict is to keep them, the fastest first."""
    return _winners(records, identity(target))


def _winners(records: Iterable[Record], machine: dict[str, Any]) -> dict[str, list[Config]]:
    verdicts = (x for x in records if x.status in ("kept", "dropped") and x.target == machine)
    latest = {(x.kernel, config_key(x.choices)): x for x in sorted(verdicts, key=lambda x: x.time)}
    ranked: dict[str, list[Config]] = {}
    for key, record in sorted(latest.items(), key=lambda item: (item[1].ratio or 0, item[0])):
        if record.status == "kept":
            ranked.setdefault(key[0], []).append(record.choices)
    return ranked


def _nearest(records: Sequence[Record], target: Target) -> dict[str, Any] | None:
    """Of the records' machines that suit a target, the most similar, and then the latest."""
    own, free = identity(target), () if target.gpu else _CONDITIONS
    suited = [x for x in records if x.target | {name: own[name] for name in free} == own]

    def rank(record: Record) -> tuple[int, float]:
        return sum(record.target.get(name) == own[name] for name in free), record.time

    return max(suited, key=rank).target if suited else None


def named(log: str | os.PathLike[str] | None) -> Path | None:
    """The log's path. `None` means `$TILEWRIGHT_TUNING_LOG`, and `""` means no log."""
    chosen = os.environ.get(VARIABLE, "").strip() if log is None else log
    return None if isinstance(chosen, str) and not chosen else as_path(chosen)


def to_apply(log: str | os.PathLike[str] | None, target: Target) -> dict[str, list[Config]]:
    """The `winners`. For a target with levels, each key starts with the text of its level."""
    if (path := named(log)) is None:
        return {}
    try:
        records = read(path)
    except Error as error:
        raise Error(f"{error}. {VARIABLE} names it" if log is None else str(error)) from None
    levels = with_dot_products(target)
    nearest = {x: machine for x in levels or [target] if (machine := _nearest(records, x))}
    if records and not nearest:
        machine, other = identity([*levels, target][0]), records[-1].target
        differences = (
            f"{x} {other.get(x)}, not {y}"
            for x, y in machine.items()
            if other.get(x) != y and (target.gpu or x not in _CONDITIONS)
        )
        warn(f"the tuning log {path} is for another target, with {'; '.join(differences)}")
    return {
        (x.text if levels else "") + key: best
        for x, machine in nearest.items()
        for key, best in _winners(records, machine).items()
    }
