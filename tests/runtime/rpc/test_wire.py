import io
import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.runtime.execution.timing import BenchmarkResult
from tilewright.runtime.rpc import wire


def read(message: bytes):
    stream = io.BytesIO(message)
    values = wire.unpack(stream.readinto, lambda *items: ("resolved", *items))
    assert stream.tell() == len(message) == wire.HEADER.size + wire.HEADER.unpack_from(message)[0]
    return values


def sent(value):
    packed = wire.pack(value, lambda x: wire.Reference(type(x).__name__))
    _, arrived = read(b"".join(wire.message([packed, packed])))
    return arrived


LEAVES = st.one_of(
    st.none(), st.booleans(), st.integers(), st.floats(), st.binary(), st.text(), st.just("array")
)


def containers(items):
    return st.lists(items) | st.lists(items).map(tuple) | st.dictionaries(LEAVES, items)


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(st.recursive(LEAVES, containers, max_leaves=12))
def test_plain_values_arrive_unchanged(value):
    assert repr(sent(value)) == repr(value)


@pytest.mark.parametrize(
    "array",
    [
        np.arange(6.0).reshape(2, 3).T,
        np.arange(6, dtype=">i4")[::-2],
        np.broadcast_to(np.float32(1), (2, 2)),
        np.array(True),
        np.zeros((2, 0, 3), "f2"),
        np.ones(3, ml_dtypes.bfloat16),
        np.uint64(2**64 - 1),
        np.float64(0.5),
    ],
)
def test_arrays_arrive_whatever_their_layout(array):
    got, after = sent([array, b"after"])
    assert (type(got), got.dtype.name, got.shape) == (type(array), array.dtype.name, array.shape)
    assert (got == array).all()
    assert after == b"after"


def test_only_listed_records_cross_by_value():
    timing = BenchmarkResult((1.0, 2.0), simulated=True)
    assert sent([timing, Path("a/b"), tw.cpu()]) == [timing, "a/b", ("resolved", "Device")]


def test_what_cannot_be_sent_is_refused():
    endless = []
    endless.append(endless)
    for value, text in ((endless, "contains itself"), (np.array([None]), "array of object")):
        with pytest.raises(tw.Error, match=text):
            sent(value)


@pytest.mark.parametrize(
    "content", [[0, [["object", [1]]]], [["eval", "1"], []], [["record", "Popen", "ls"], []]]
)
def test_a_message_makes_no_other_type(content):
    text = json.dumps(content).encode()
    with pytest.raises((ValueError, KeyError), match=r"object|eval|Popen"):
        read(b"".join(wire.message([[len(text).to_bytes(8, "little"), text]])))


@pytest.mark.parametrize("sizes", [[3], [8], [3, 5, 0, 1], [30, 2], [7, 17]])
def test_chunks_are_full_and_in_order(monkeypatch, sizes):
    monkeypatch.setattr(wire, "CHUNK", 8)
    pieces = [bytes(range(size)) for size in sizes]
    whole = b"".join(pieces)
    assert list(wire.chunks(pieces)) == [whole[i : i + 8] for i in range(0, len(whole), 8)]
