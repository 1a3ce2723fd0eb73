"""Take a pretrained ResNet from PyTorch through tuning to the virtual machine, weights apart.

    pip install torch transformers onnxscript
    python examples/pytorch_resnet.py --budget 60 [--target cuda]

The tuning log stays in the folder, so a later run goes on from it, or with --budget 0 just uses it.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
import transformers

import tilewright as tw


class Classifier(torch.nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.model = transformers.AutoModelForImageClassification.from_pretrained(name)

    def forward(self, image: torch.Tensor) -> torch.Tensor:
        return self.model(image).logits


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="microsoft/resnet-50", help="a name, or a folder")
    parser.add_argument("--target", default="llvm")
    parser.add_argument("--budget", type=float, default=60, help="seconds to tune for")
    parser.add_argument("--folder", type=Path, default="build/resnet", help="for the tuning log")
    args = parser.parse_args()

    classifier = Classifier(args.model).eval()
    image = torch.randn(1, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    program = torch.export.export(classifier, (image,))

    args.folder.mkdir(parents=True, exist_ok=True)
    log = args.folder / "tuning.jsonl"
    log.touch()
    if args.budget:
        print(tw.tune(program, log, args.budget, args.target, keep_params_as_input=True))

    whole = tw.compile(program, args.target, tuning_log=log, keep_params_as_input=True)
    lib, params = tw.detach_params(whole)
    print(f"{len(params['main'])} weights are detached")

    vm = tw.VirtualMachine(lib, lib.device)
    packed = vm["transform_params"](*params["main"])  # Once, and again for any other weights.
    x = tw.tensor(image, lib.device)
    logits = vm["main"](x, *packed)[0].numpy()

    with torch.no_grad():
        want = classifier(image).numpy()
    error = np.linalg.norm(logits - want) / np.linalg.norm(want)
    print(f"Top class {logits.argmax()}, at a relative error of {error:.1e} from PyTorch")
    print(vm.time_evaluator("main", lib.device, number=5, repeat=3)(x, *packed))


if __name__ == "__main__":
    main()
