import sys

import pytest

from tilewright.cli import opt


def test_deeply_nested_text_is_an_error(tmp_path, monkeypatch):
    (path := tmp_path / "deep.mlir").write_text("builtin.module attributes {a = " + "[" * 5000)
    monkeypatch.setattr(sys, "argv", ["tilewright-opt", str(path)])
    with pytest.raises(SystemExit, match="nested too deeply"):
        opt.main()
