"""Answer a prompt greedily with SmolLM2-135M-Instruct and its key/value cache.

    pip install torch transformers onnxscript
    python examples/generate_text.py "Why is the sky blue?"

The first run exports the model to ONNX with PyTorch, which takes a minute or two and 550 MB of
disk. One compile then serves the prompt and every later token, as the cache grows.
"""

import argparse
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from itertools import islice, takewhile
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import transformers

import tilewright as tw

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"

Feeds = dict[str, np.ndarray]


class Step(torch.nn.Module):
    """New tokens and the cache so far, to the last token's logits and the longer cache."""

    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModelForCausalLM.from_pretrained(
            REPOSITORY, dtype=torch.float32
        )

    def forward(self, ids: torch.Tensor, past: list[torch.Tensor]) -> list[torch.Tensor]:
        cache = transformers.DynamicCache()
        for layer, (keys, values) in enumerate(zip(past[::2], past[1::2])):
            cache.update(keys, values, layer)
        results = [self.model(ids, past_key_values=cache, logits_to_keep=1).logits]
        for layer in cache.layers:
            results += [layer.keys, layer.values]
        return results


def blank_cache(length: int) -> Feeds:
    config = transformers.AutoConfig.from_pretrained(REPOSITORY)
    shape = (1, config.num_key_value_heads, length, config.head_dim)
    return {
        f"past_key_values.{layer}.{part}": np.zeros(shape, np.float32)
        for layer in range(config.num_hidden_layers)
        for part in ("key", "value")
    }


def export(folder: Path) -> Path:
    """The path of the ONNX model in `folder`, where it is written unless it is there already."""
    path = folder / "model.onnx"
    if path.exists():
        return path
    # PyTorch would take an example size of 0 or 1 to be fixed.
    ids, cache = torch.zeros((1, 3), dtype=torch.int64), blank_cache(4)
    program = torch.onnx.export(
        Step().eval(),
        (ids, [torch.from_numpy(array) for array in cache.values()]),
        input_names=["input_ids", *cache],
        output_names=["logits", *(name.replace("past_key_values", "present") for name in cache)],
        dynamic_shapes=({1: "sequence"}, [{2: "past"}] * len(cache)),
        opset_version=18,
        verbose=False,
    )
    folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=folder) as staging:
        program.save(Path(staging, path.name), external_data=True)
        # The model arrives after its weights, so that an interrupted export is done again.
        for name in (f"{path.name}.data", path.name):
            Path(staging, name).replace(folder / name)
    return path


def greedy(run: Callable[[Feeds], Sequence[np.ndarray]], prompt: Sequence[int]) -> Iterator[int]:
    """The likeliest next token, again and again."""
    ids, cache = list(prompt), blank_cache(0)
    while True:
        logits, *present = run({"input_ids": np.array([ids], np.int64)} | cache)
        ids, cache = [int(logits[0, -1].argmax())], dict(zip(cache, present))
        yield ids[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
    parser.add_argument("--tokens", type=int, default=64, help="the most to generate")
    parser.add_argument("--folder", type=Path, default="build/smollm2", help="for the ONNX model")
    args = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(REPOSITORY)
    chat = [{"role": "user", "content": args.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
    lib = tw.compile(export(args.folder))

    answer = takewhile(lambda token: token != tokenizer.eos_token_id, greedy(lib.run, prompt))
    streamer = transformers.TextStreamer(tokenizer)
    start, count = time.perf_counter(), 0
    for token in islice(answer, args.tokens):
        streamer.put(np.array([token]))
        count += 1
    streamer.end()
    print(f"{count} tokens in {time.perf_counter() - start:.2f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
