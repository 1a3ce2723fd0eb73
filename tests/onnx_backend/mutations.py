"""Spoils ONNX's node tests, one attribute or input at a time, and prints those that end badly.

python -m tests.onnx_backend.mutations [OPERATOR ...] [--each 10] [--seed 0]

A spoiled model must run, or raise a `tw.Error` that names its node.
"""

import argparse
import multiprocessing
import os
import re
import resource
import sys
import traceback
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

import tilewright as tw
from tests.models import describe
from tests.onnx_backend.node_suite import cases
from tilewright.dtypes import Array

_NAME = "spoiled"
_INTEGERS = (-(1 << 63), -(1 << 31) - 1, -100, -2, -1, 0, 0, 1, 2, 3, 7, 1 << 40, (1 << 63) - 1)
_FLOATS = (np.nan, np.inf, -np.inf, -1.0, 0.0, 1e-30, 1e30)
_DTYPES = ("bool", "uint8", "int32", "int64", "uint64", "float16", "float32", "float64")
_CPU_SECONDS, _MEMORY_BYTES = 20, 3 << 30


class Mutant(NamedTuple):
    model: onnx.ModelProto
    feed: dict[str, Array]
    change: str


def _other_list(random: Random, items: list, choices: Sequence) -> list:
    new, at = random.choice(choices), random.randrange(len(items) or 1)
    replaced = [*items[:at], new, *items[at + 1 :]]
    return random.choice([[], items[1:], [*items, new], [new] * len(items), replaced, replaced])


def _spoil_attribute(random: Random, node: onnx.NodeProto, name: str, kind: int) -> str:
    old = next((x for x in node.attribute if x.name == name), AttributeProto())
    value = {
        AttributeProto.INT: random.choice(_INTEGERS),
        AttributeProto.INTS: _other_list(random, list(old.ints) or [1, 1], _INTEGERS),
        AttributeProto.FLOAT: random.choice(_FLOATS),
        AttributeProto.FLOATS: _other_list(random, list(old.floats), _FLOATS),
        AttributeProto.STRING: random.choice(["", "other", old.s[1:], old.s * 2]),
        AttributeProto.STRINGS: _other_list(random, list(old.strings), [b"other"]),
        AttributeProto.TENSOR: numpy_helper.from_array(np.ones(random.randrange(3))),
        AttributeProto.GRAPH: onnx.GraphProto(),
    }.get(kind)
    if random.random() < 0.15:
        value, kind = random.choice([None, 1, 0.5, "text", [1, 2]]), None
    if old.name:
        node.attribute.remove(old)
    if value is not None:
        node.attribute.append(helper.make_attribute(name, value, attr_type=kind))
    return f"{name}={' '.join(str(value).split())}"


def _other_array(random: Random, x: Array) -> Array:
    values = _INTEGERS if x.dtype.kind in "iu" else _FLOATS
    shape = _other_list(random, list(x.shape), (0, 1, 2, 5))
    match random.randrange(4):
        case 0:
            return x.astype(random.choice(_DTYPES))
        case 1 if x.size:
            x = x.copy()
            x.flat[random.randrange(x.size)] = np.array(random.choice(values)).astype(x.dtype)
            return x
        case _:
            return np.resize(x, shape)


def mutant(case, random: Random) -> Mutant:
    model = onnx.ModelProto.FromString(case.model.SerializeToString())
    graph, (node,) = model.graph, model.graph.node
    node.name = _NAME
    given = (
        numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
        for x in case.data_sets[0][0]
    )
    feed = dict(zip((x.name for x in graph.input), given))
    attributes = onnx.defs.get_schema(
        node.op_type, model.opset_import[0].version, node.domain
    ).attributes
    if attributes and (random.random() < 0.5 or not feed):
        name = random.choice(sorted(attributes))
        change = _spoil_attribute(random, node, name, int(attributes[name].type))
    elif feed and random.random() < 0.85:
        name = random.choice(list(feed))
        with np.errstate(all="ignore"):
            x = feed[name] = _other_array(random, feed[name])
        change = f"{name}: {x.dtype}{list(x.shape)} {x.ravel().tolist() if x.size < 9 else ''}"
    else:
        node.input[:] = _other_list(random, list(node.input), ["", *feed])
        change = f"inputs {node.input}"
    # What acts as a shape takes one way through the importer if it is known, and another if not.
    if random.random() < 0.5:
        known = [name for name in list(feed)[1:] if feed[name].size < 9]
        graph.initializer.extend(numpy_helper.from_array(feed.pop(name), name) for name in known)
        change += f", with {known} constant"
    del graph.input[:]
    graph.input.extend(describe(name, x) for name, x in feed.items())
    return Mutant(model, feed, f"{case.name}, {change}")


def _judge(pipe, spoiled: Mutant) -> None:
    resource.setrlimit(resource.RLIMIT_CPU, (_CPU_SECONDS, _CPU_SECONDS + 1))
    resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_BYTES, _MEMORY_BYTES))
    try:
        tw.compile(spoiled.model).run(spoiled.feed)
    except tw.Error as error:
        # The mistake may show only at a node of a subgraph.
        named = _NAME in str(error) or re.match(r"\w+ node '", str(error))
        pipe.send(("refused", "") if named else ("unnamed", str(error)))
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)[:-4:-1]
        places = ", ".join(f"{os.path.basename(x.filename)}:{x.lineno}" for x in frames)
        pipe.send(("crashed", f"{error!r} at {places}"))
    else:
        pipe.send(("ran", ""))


def _outcome(spoiled: Mutant) -> tuple[str, str]:
    context = multiprocessing.get_context("fork")
    pipe, theirs = context.Pipe()
    process = context.Process(target=_judge, args=(theirs, spoiled))
    process.start()
    theirs.close()
    process.join()
    return ("crashed", f"status {process.exitcode}") if process.exitcode else pipe.recv()


def outcomes(operators: Sequence[str], each: int, seed: int) -> Iterator[tuple[str, str]]:
    """For each mutant: ran, refused, unnamed or crashed, and what was done and happened."""
    by_operator = defaultdict(list)
    for name, case in cases().items():
        if len(case.model.graph.node) == 1 and "_expanded" not in name:
            by_operator[case.model.graph.node[0].op_type].append(case)
    for operator in operators or sorted(by_operator):
        try:  # This also leaves each forked process the compiler, imported and warm.
            tw.compile(by_operator[operator][0].model)
        except tw.Error:
            continue
        random = Random(f"{operator}{seed}")
        for _ in range(each):
            spoiled = mutant(random.choice(by_operator[operator]), random)
            kind, message = _outcome(spoiled)
            yield kind, f"{spoiled.change}: {message}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("operators", nargs="*", metavar="OPERATOR")
    parser.add_argument("--each", type=int, default=10, help="mutants for each operator")
    parser.add_argument("--seed", type=int, default=0)
    args, counts = parser.parse_args(), Counter()
    for kind, message in outcomes(args.operators, args.each, args.seed):
        counts[kind] += 1
        if kind not in ("ran", "refused"):
            print(kind, message[:400], flush=True)
    print(f"{counts.total()} mutants: " + ", ".join(f"{n} {k}" for k, n in counts.most_common()))
    sys.exit(counts["unnamed"] + counts["crashed"] > 0)


if __name__ == "__main__":
    main()
