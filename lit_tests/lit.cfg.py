"""Runs each .mlir file's RUN lines with the tools of the Python environment that runs lit."""

import os
import sysconfig
from pathlib import Path

import lit.formats

config = globals()["config"]  # lit puts it there.

config.name = "Tilewright"
config.suffixes = [".mlir"]
config.test_format = lit.formats.ShTest()
config.test_source_root = str(Path(__file__).parent)
config.environment["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
config.environment["TILEWRIGHT_CACHE_DIR"] = "off"
config.environment["PYTHONPATH"] = str(Path(__file__).parents[1])
