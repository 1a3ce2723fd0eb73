"""What each setting of `freeze` costs a call of `torch.compile`.

Run it with `python -m benchmarks.torch_weights`. The settings take turns on one thread, and each
figure is the least CPU time of its rounds.
"""

import importlib
import os
import time
from collections.abc import Callable
from typing import Any

from tilewright.torch_backend import backend

torch: Any = importlib.import_module("torch")

_ROUNDS = 30
_SETTINGS = (True, None, False)


def _convolutions() -> Any:
    nn = torch.nn
    blocks = [(nn.Conv2d(128, 128, 3, padding=1), nn.BatchNorm2d(128), nn.ReLU()) for _ in range(8)]
    return nn.Sequential(*(layer for block in blocks for layer in block))


def _dense() -> Any:
    blocks = [(torch.nn.Linear(1024, 1024), torch.nn.ReLU()) for _ in range(16)]
    return torch.nn.Sequential(*(layer for block in blocks for layer in block))


_CASES: dict[str, tuple[Callable[[], Any], tuple[int, ...]]] = {
    "convolutions": (_convolutions, (1, 128, 28, 28)),
    "dense, 128 rows": (_dense, (128, 1024)),
    "dense, 8 rows": (_dense, (8, 1024)),
    "dense, 1 row": (_dense, (1, 1024)),
}


def main() -> None:
    os.environ["TILEWRIGHT_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print("| Model | MB | " + " | ".join(f"`{x}`" for x in _SETTINGS) + " |\n" + "|---" * 5 + "|")
    for name, (make, shape) in _CASES.items():
        torch.compiler.reset()
        net, x = make().eval(), torch.randn(shape)
        calls = [torch.compile(net, backend=backend, options={"freeze": f}) for f in _SETTINGS]
        least = [float("inf")] * len(calls)
        with torch.no_grad():
            for _ in range(_ROUNDS):
                for index, call in enumerate(calls):
                    start = time.thread_time()
                    call(x)
                    least[index] = min(least[index], time.thread_time() - start)
        megabytes = sum(weight.nbytes for weight in net.parameters()) / 1e6
        times = " | ".join(f"{1e3 * seconds:.1f} ms" for seconds in least)
        print(f"| {name} | {megabytes:.0f} | {times} |", flush=True)


if __name__ == "__main__":
    main()
