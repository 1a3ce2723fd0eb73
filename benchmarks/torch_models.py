"""python -m benchmarks.torch_models FOLDER NAME...: well-known models with seeded weights.

Each is written both as ONNX and as a `torch.export` program, for the `gpu` benchmark. Nothing is
downloaded.
"""

import argparse
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers

from benchmarks.gpu_engines import TORCH_PROGRAM
from tilewright.compiler.torch_export import exporting

Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Recipe:
    network: torch.nn.Module
    call: Callable[..., Any]
    """From the network and its inputs, in order, to its outputs."""
    workloads: dict[str, Tensors]
    example: Tensors | None = None
    """What to trace with, if not the first workload. PyTorch takes a size of 0 or 1 to be fixed."""
    open_axes: list[tuple[int, ...]] | None = None
    """For each input."""


class Positional(torch.nn.Module):
    def __init__(self, recipe: Recipe) -> None:
        super().__init__()
        self.network, self.call = recipe.network, recipe.call

    def forward(self, inputs: list[torch.Tensor]) -> Any:
        return self.call(self.network, *inputs)


def classifier(config: type[transformers.PretrainedConfig], batch: int, **sizes: Any) -> Recipe:
    """The library's default sizes are those of ResNet-50 and ViT-Base."""
    settings = config(num_labels=1000, **sizes)
    network = transformers.AutoModelForImageClassification.from_config(settings)
    images = {"images": torch.randn(batch, 3, 224, 224)}
    return Recipe(network, lambda net, x: net(x).logits, {f"b{batch}": images})


def minilm(layers: int = 6) -> Recipe:
    config = transformers.BertConfig(
        hidden_size=384, intermediate_size=1536, num_attention_heads=12, num_hidden_layers=layers
    )

    def tokens(batch: int, length: int) -> Tensors:
        ids = torch.randint(config.vocab_size, (batch, length))
        return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}

    return Recipe(
        transformers.BertModel(config, add_pooling_layer=False),
        lambda net, ids, mask: net(ids, mask).last_hidden_state,
        {"b1s128": tokens(1, 128), "b32s128": tokens(32, 128)},
        tokens(2, 9),
        [(0, 1), (0, 1)],
    )


def smollm2(layers: int = 30) -> Recipe:
    """SmolLM2-135M, from new tokens and the cache to the last logits and the longer cache."""
    config = transformers.LlamaConfig(
        vocab_size=49152,
        hidden_size=576,
        intermediate_size=1536,
        num_attention_heads=9,
        num_key_value_heads=3,
        num_hidden_layers=layers,
        tie_word_embeddings=True,
    )

    def step(net: Any, ids: torch.Tensor, *past: torch.Tensor) -> list[torch.Tensor]:
        cache = transformers.DynamicCache(zip(past[::2], past[1::2]))
        logits = net(ids, past_key_values=cache, logits_to_keep=1).logits
        return [logits, *(x for layer in cache.layers for x in (layer.keys, layer.values))]

    def tokens(new: int, past: int) -> Tensors:
        shape = (1, config.num_key_value_heads, past, config.head_dim)
        names = [f"past_key_values.{i}.{part}" for i in range(layers) for part in ("key", "value")]
        ids = torch.randint(config.vocab_size, (1, new))
        return {"input_ids": ids} | {name: torch.randn(shape) for name in names}

    return Recipe(
        transformers.LlamaForCausalLM(config),
        step,
        {"decode256": tokens(1, 256), "prefill128": tokens(128, 0)},
        tokens(3, 4),
        [(1,), *[(2,)] * (2 * layers)],
    )


RECIPES: dict[str, Callable[[], Recipe]] = {
    "resnet50": partial(classifier, transformers.ResNetConfig, 1),
    "resnet50-b32": partial(classifier, transformers.ResNetConfig, 32),
    "vit": partial(classifier, transformers.ViTConfig, 1),
    "vit-b32": partial(classifier, transformers.ViTConfig, 32),
    "minilm": minilm,
    "smollm2": smollm2,
    # The same kernels in two layers, for the simulator.
    "vit-short": partial(classifier, transformers.ViTConfig, 1, num_hidden_layers=2),
    "smollm2-short": partial(smollm2, layers=2),
}


def write(make: Callable[[], Recipe], folder: Path) -> None:
    torch.manual_seed(0)
    recipe = make()
    example = recipe.example or next(iter(recipe.workloads.values()))
    dynamic = torch.export.Dim.DYNAMIC
    shapes = recipe.open_axes and ([dict.fromkeys(axes, dynamic) for axes in recipe.open_axes],)
    module = Positional(recipe).eval().requires_grad_(False)
    program = torch.export.export(module, (list(example.values()),), dynamic_shapes=shapes)
    folder.parent.mkdir(parents=True, exist_ok=True)
    # The folder appears whole, so that an interrupted export is done again.
    with TemporaryDirectory(dir=folder.parent) as temporary:
        staging = Path(temporary, folder.name)
        staging.mkdir()
        torch.export.save(program, staging / TORCH_PROGRAM)
        with exporting():
            converted = torch.onnx.export(
                program, input_names=list(example), opset_version=18, verbose=False
            )
        converted.save(staging / "model.onnx", external_data=True)
        for name, tensors in recipe.workloads.items():
            np.savez(staging / f"{name}.npz", **{key: x.numpy() for key, x in tensors.items()})
        staging.rename(folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="a model that is there already is kept")
    parser.add_argument("names", nargs="+", choices=RECIPES)
    args = parser.parse_args()
    for name in args.names:
        if not (args.folder / name).exists():
            print(f"Making {name}...", file=sys.stderr)
            write(RECIPES[name], args.folder / name)


if __name__ == "__main__":
    main()
