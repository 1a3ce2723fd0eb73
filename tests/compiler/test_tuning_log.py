import json
import resource
from dataclasses import replace

import pytest

import tilewright as tw
from tests.models import make_model, node, normal
from tests.runtime.files.test_load import RELEASED
from tilewright.compiler import driver, tuning_log
from tilewright.compiler.tuning_log import Record, identity, winners
from tilewright.target import parse_target

TARGET = parse_target("llvm -mcpu=x86-64-v3")


def record(kernel="a", rows=1, status="kept", ratio=0.9, time=1.0, target=TARGET):
    return Record(kernel, identity(target), {"rows": rows}, status, ratio, time=time)


RECORDS = [record(), record("b", 2), record("b", 3, "timed")]


@pytest.fixture
def log(tmp_path):
    tuning_log.append(path := tmp_path / "log.jsonl", RECORDS)
    return path


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.replace(b"\n", b"\r\n"),
        lambda x: b"\n \n" + x.replace(b"\n", b"\n\n"),
        lambda x: b"\xef\xbb\xbf" + x,
        lambda x: x.replace(b"\n", b"\n\xef\xbb\xbf"),
        lambda x: x.replace(b"\n", b""),
        lambda x: x + b"\0" * 40,
        lambda x: x.replace(b"}\n", b', "later": [1]}\n'),
    ],
)
def test_untidy_files_read_the_same(log, change):
    log.write_bytes(change(log.read_bytes()))
    assert tuning_log.read(log) == RECORDS


@pytest.mark.filterwarnings("error")
def test_a_line_torn_anywhere_costs_only_itself(log):
    whole = log.read_bytes()
    for size in range(1, whole.index(b"\n"), 7):
        log.write_bytes(whole + whole[:size])
        assert tuning_log.read(log) == RECORDS
        tuning_log.append(log, RECORDS[:1])
        assert tuning_log.read(log) == [*RECORDS, RECORDS[0]]
        log.write_bytes(whole + whole[:size] + whole)
        assert tuning_log.read(log) == RECORDS * 2


@pytest.mark.parametrize(
    ("field", "value"),
    [("tilewright_tuning", 2), ("kernel", []), ("choices", 1), ("ratio", None), ("status", [])],
)
def test_a_bad_record_is_skipped_with_a_warning(log, field, value):
    text = log.read_text()
    log.write_text(text + json.dumps(json.loads(text.split("\n")[0]) | {field: value}))
    with pytest.warns(UserWarning, match="line 4"):
        assert tuning_log.read(log) == RECORDS


@pytest.mark.parametrize(
    ("old", "new"), [('"rows": 1', '"rows": 1,'), ('"rows": 1', "rows: 1"), ("}\n", "},\n")]
)
def test_a_bad_edit_is_not_taken_for_a_torn_line(log, old, new):
    log.write_text(log.read_text().replace(old, new, 1))
    with pytest.warns(UserWarning, match="line 1: it is not JSON"):
        assert tuning_log.read(log) == RECORDS[1:]


def test_the_latest_verdict_counts_in_any_order():
    records = [
        record(rows=1, ratio=0.5),
        record(rows=1, status="dropped", time=2.0),
        record(rows=2, ratio=0.9),
        record(rows=3, status="dropped"),
        record(rows=3, ratio=0.8, time=2.0),
        record(rows=4, status="timed", ratio=0.1),
        record(rows=5, ratio=0.1, target=replace(TARGET, cores=99)),
    ]
    for order in (records, records[::-1]):
        assert winners(order, TARGET) == {"a": [{"rows": 3}, {"rows": 2}]}


def test_a_target_is_its_fields_and_not_its_spelling(log):
    respelled = parse_target("cpu -jit=mcjit -num-cores=4 -mcpu=x86-64-v3")
    assert tuning_log.to_apply(log, respelled).keys() == {"a", "b"}
    with pytest.warns(UserWarning, match="another target, with registers 16, not 32$"):
        assert tuning_log.to_apply(log, replace(TARGET, registers=32, cores=7)) == {}


def test_the_records_of_the_most_similar_machine_apply(tmp_path):
    many, large = replace(TARGET, cores=64), replace(TARGET, cores=64, l2_bytes=2 << 20)
    records = [record(rows=1, time=3.0), record(rows=2, target=many), record(rows=3, target=large)]
    tuning_log.append(path := tmp_path / "log", records)
    for target, rows in [(TARGET, 1), (many, 2), (large, 3), (replace(many, cores=9), 1)]:
        assert tuning_log.to_apply(path, target) == {"a": [{"rows": rows}]}


@pytest.mark.parametrize("data", [b"\x08\x07\x12onnx", b'{"a": 1}\n', "{}".encode("utf-16")])
def test_other_files_are_refused(log, data):
    log.write_bytes(data)
    with pytest.raises(tw.Error, match="is not a tuning log"):
        tuning_log.read(log)


def test_a_missing_log_names_the_variable_that_asked_for_it(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWRIGHT_TUNING_LOG", str(tmp_path / "absent"))
    with pytest.raises(tw.Error, match=r"absent.*TILEWRIGHT_TUNING_LOG"):
        tuning_log.to_apply(None, TARGET)
    assert tuning_log.to_apply("", TARGET) == {}


def test_a_disk_that_takes_only_a_part_is_an_error(tmp_path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises(tw.Error, match="cannot write the tuning log"):
            tuning_log.append(tmp_path / "log.jsonl", RECORDS)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_a_record_from_before_a_kernel_had_algorithms_keeps_the_plain_one(monkeypatch):
    """Version 0.1.0 computed every 1-D convolution as a plain sum."""
    monkeypatch.setenv("TILEWRIGHT_CACHE_DIR", "off")
    target = "llvm -mtriple=x86_64-linux -mcpu=x86-64-v3"
    model = make_model(
        [node("Conv", "x w", "y")], {"x": (1, 256, 2000)}, {"w": normal(256, 256, 5)}
    )
    with driver.applying({}) as choices:
        assert "winograd" in tw.compile(model, target).get_graph_json()
    (key,) = choices.decisions
    tiles = json.loads((RELEASED / "v1-tuning.jsonl").read_text().splitlines()[0])["choices"]
    with driver.applying({key: [tiles]}) as choices:
        assert "winograd" not in tw.compile(model, target).get_graph_json()
    assert choices.config(key) == {"winograd": None} | tiles


@pytest.mark.filterwarnings("error")
def test_a_released_log_still_applies():
    """Version 0.1.0 wrote it, for a target on which Strassen's algorithm was then the default."""
    target, log = "llvm -mtriple=x86_64-linux -mcpu=x86-64-v3", RELEASED / "v1-tuning.jsonl"
    nodes = [node("MatMul", "x w", "y"), node("Conv", "image filters", "z", pads=[1] * 4)]
    weights = {"w": normal(96, 80), "filters": normal(48, 48, 3, 3)}
    model = make_model(nodes, {"x": (64, 96), "image": (1, 48, "h", "w")}, weights, ["y", "z"])
    records = tuning_log.to_apply(log, parse_target(target))
    with driver.applying(records) as choices:
        tw.compile(model, target)
    assert len(records) == 2
    for key, (config,) in records.items():
        assert config.items() <= choices.config(key).items()
