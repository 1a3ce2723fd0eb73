"""Python runs this file at its start when `tilewright exec` has put its folder on the path.

The program may be in an environment without Tilewright, so this imports none of it.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import runpy
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_LIBRARY = os.environ.get("TILEWRIGHT_PROVIDER_LIBRARY")


class _Finder:
    """Installs the provider once the program has imported ONNX Runtime, if it ever does."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        if name != "onnxruntime":
            return None
        others = (x.find_spec(name, path, target) for x in sys.meta_path if x is not self)
        spec = next(filter(None, others), None)
        loader: Any = spec and spec.loader
        if loader:
            execute = loader.exec_module

            def execute_and_install(module: ModuleType) -> None:
                execute(module)
                patch = runpy.run_path(os.path.join(_HERE, os.pardir, "patch.py"))
                try:
                    patch["put_first"](module, _LIBRARY, {})
                except ImportError as error:  # The program would take this for a missing package.
                    sys.exit(f"error: {error}")

            loader.exec_module = execute_and_install
        return spec


if _LIBRARY:
    sys.meta_path.insert(0, _Finder())

# This file hides the environment's own file of the same name, which must still run.
_rest = [folder for folder in sys.path if os.path.abspath(folder) != _HERE]
if (_spec := importlib.machinery.PathFinder.find_spec("sitecustomize", _rest)) and _spec.loader:
    sys.modules["sitecustomize"] = importlib.util.module_from_spec(_spec)
    _spec.loader.exec_module(sys.modules["sitecustomize"])
