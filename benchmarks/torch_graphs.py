"""What each graph that `torch.compile` makes of DistilBERT costs in time and memory.

Run it with `python -m benchmarks.torch_graphs`. It downloads the model, and compiles with no cache.
Times are CPU times on one thread, and include PyTorch's own tracing and export.
"""

import importlib
import os
import time
from pathlib import Path
from typing import Any

from tilewright.torch_backend import backend

torch: Any = importlib.import_module("torch")
transformers: Any = importlib.import_module("transformers")

_MODEL = "distilbert/distilbert-base-uncased"
# Dynamo compiles for the first shape, then for any length, and then for any batch too.
_SHAPES = ((1, 16), (1, 24), (4, 32), (3, 50))


def _megabytes(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) * 1024 / 1e6


def main() -> None:
    os.environ |= {"TILEWRIGHT_NUM_THREADS": "1", "TILEWRIGHT_CACHE_DIR": "off"}
    torch.set_num_threads(1)
    net = transformers.AutoModel.from_pretrained(_MODEL).eval()
    compiled = torch.compile(net, backend=backend)
    print("| Input | First call | Memory added | Peak of the process |\n" + "|---" * 4 + "|")
    with torch.no_grad():
        for shape in _SHAPES:
            ids = torch.randint(net.config.vocab_size, shape)
            inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
            want = net(**inputs).last_hidden_state
            before, start = _megabytes("VmRSS"), time.process_time()
            got = compiled(**inputs).last_hidden_state
            seconds, added = time.process_time() - start, _megabytes("VmRSS") - before
            torch.testing.assert_close(got, want, rtol=1e-3, atol=1e-4)
            figures = f"{seconds:.1f} s | {added:.0f} MB | {_megabytes('VmHWM'):,.0f} MB"
            print(f"| {shape[0]} × {shape[1]} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
