"""Answer a question with a language model, as docs/generation.md describes.

python -m onnxruntime_genai.models.builder -m HuggingFaceTB/SmolLM2-135M-Instruct \\
    -o smollm2 -p int4 -e cpu --extra_options hf_token=false
python examples/generate_text.py smollm2 "Why is the sky blue?"
"""

import argparse

from tilewright import llm

parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
parser.add_argument("folder", help="an exported model, or a Hugging Face name that has one")
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
args = parser.parse_args()

model = llm.load(args.folder)
for text in model.generate(args.prompt, max_tokens=64):
    print(text, end="", flush=True)
print()
