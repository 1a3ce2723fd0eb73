"""Functions that the tests' workers import, to show what goes on inside them."""

import gc
import mmap
import os
import subprocess
import sys
import time

import numpy as np

import tilewright as tw
from tilewright.runtime.host.memory import address, view_at

tw.register_func("test.pid", os.getpid)
tw.register_func("test.sleep", time.sleep)
tw.register_func("test.exit", os._exit)
tw.register_func("test.modules", lambda: sorted(sys.modules))
tw.register_func("test.echo", lambda *arguments, **keywords: (arguments, keywords))
tw.register_func("test.divide", lambda a, b: a / b)
tw.register_func("test.unsendable", lambda: [tw.empty(1), {1, 2}])
tw.register_func("test.tensors", lambda: sum(type(x) is tw.Tensor for x in gc.get_objects()))
tw.register_func("test.start_child", lambda: subprocess.Popen(["sleep", "600"]).pid)

_FORBIDDEN = mmap.mmap(-1, 1 << 20, prot=0)


@tw.register_func("test.forbidden")
def forbidden(*shape: int) -> tw.Tensor:
    """A kernel that reads this tensor crashes."""
    start = address(np.frombuffer(_FORBIDDEN, np.uint8))
    return tw.Tensor(view_at(start, shape, np.float32))
