"""Rank sentences by their likeness to a query, with all-MiniLM-L6-v2.

    pip install huggingface_hub tokenizers
    python examples/sentence_similarity.py "A query" "One sentence" "Another"

The model is compiled once with its batch and length open, and then runs at two sizes.
"""

import argparse
from collections.abc import Sequence

import numpy as np
from huggingface_hub import hf_hub_download
from numpy.typing import NDArray
from tokenizers import Tokenizer

import tilewright as tw

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my neural network run faster?"
SENTENCES = (
    "The recipe calls for two eggs and a cup of flour.",
    "A compiler can speed up deep learning inference.",
    "She ran faster than anyone else in the race.",
    "It rained all weekend.",
)


class Embedder:
    def __init__(self) -> None:
        self.tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
        self.tokenizer.enable_padding()  # To the longest of a batch, not to a fixed length.
        self.lib = tw.compile(hf_hub_download(REPOSITORY, "onnx/model.onnx"))

    def embed(self, sentences: Sequence[str]) -> NDArray[np.float32]:
        """For each sentence, the mean of its tokens' states, scaled to length 1."""
        encodings = self.tokenizer.encode_batch(list(sentences))
        ids = np.array([encoding.ids for encoding in encodings], np.int64)
        mask = np.array([encoding.attention_mask for encoding in encodings], np.int64)
        feeds = {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
        (states,) = self.lib.run(feeds)
        sums = states.sum(axis=1, where=mask[..., None] == 1)
        return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("query", nargs="?", default=QUERY)
    parser.add_argument("sentences", nargs="*", default=SENTENCES)
    args = parser.parse_args()

    embedder = Embedder()
    scores = embedder.embed(args.sentences) @ embedder.embed([args.query])[0]
    print(args.query)
    for score, sentence in sorted(zip(scores, args.sentences), reverse=True):
        print(f"{score:7.3f}  {sentence}")


if __name__ == "__main__":
    main()
