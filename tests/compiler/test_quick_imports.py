"""Dataclasses whose methods are compiled on first use behave as any others."""

import dataclasses
import sys

import pytest

from tilewright.compiler.quick_imports import quick_imports


def point_class(module):
    members = {"__module__": module, "__annotations__": {"x": int, "y": int}}
    with quick_imports():
        return dataclasses.dataclass(frozen=True, order=True)(type("Point", (), members | {"y": 2}))


def test_each_method_works_at_its_first_use_through_a_subclass():
    point = point_class("tilewright.errors")
    child = type("Child", (point,), {})
    assert repr(child(1)) == "Child(x=1, y=2)"
    assert child(1) == child(1, 2) != child(2)
    assert child(1) < child(2)
    assert hash(child(1)) == hash((1, 2))
    with pytest.raises(dataclasses.FrozenInstanceError):
        child(1).x = 3
    assert vars(point)["__eq__"].__qualname__ == "Point.__eq__"
    assert "__eq__" not in vars(child)


@pytest.mark.skipif(sys.version_info >= (3, 13), reason="nothing is deferred")
def test_only_the_compilers_classes_are_deferred_and_only_inside_the_block():
    function, before = type(point_class), dataclasses._create_fn
    assert not isinstance(vars(point_class("tilewright.errors"))["__eq__"], function)
    assert not isinstance(vars(point_class("tilewright.errors"))["__init__"], function)
    assert isinstance(vars(point_class("json"))["__eq__"], function)
    assert dataclasses._create_fn is before
