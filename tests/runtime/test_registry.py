import pytest

import tilewright as tw
from tilewright.runtime import registry


@pytest.fixture(autouse=True)
def private_table(monkeypatch):
    monkeypatch.setattr(registry, "_functions", dict(registry._functions))


def test_every_way_to_register():
    tw.register_func("called", abs)

    @tw.register_func("named")
    def double(x):
        return 2 * x

    @tw.register_func
    def bare(x):
        return x + 1

    assert [tw.get_global_func(name)(-3) for name in ("called", "named", "bare")] == [3, -6, -2]
    assert (double(1), bare(1)) == (2, 2)


def test_replaces_only_when_told_to():
    tw.register_func("f", abs)
    with pytest.raises(tw.Error, match=r"'f' is already registered.*override"):
        tw.register_func("f", str)
    assert tw.get_global_func("f") is abs
    tw.register_func("f", str, override=True)
    assert tw.get_global_func("f") is str


def test_missing_function():
    assert tw.get_global_func("absent", allow_missing=True) is None
    with pytest.raises(tw.Error, match="'absent'"):
        tw.get_global_func("absent")


def test_refuses_what_cannot_be_called():
    with pytest.raises(tw.Error, match="pass a function, not int"):
        tw.register_func("f", 3)
