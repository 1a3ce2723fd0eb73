"""Tiny language models with random weights, in the forms that exporters write.

Their tokenizer has a token for each byte, so most characters outside ASCII take several.
"""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from tests.conftest import require_module
from tests.models import make_model, node, normal

WIDTH, VOCABULARY, CONTEXT = 16, 258, 96
END, BEGIN = 256, 257
TEMPLATE = (
    "{% for m in messages %}{{ bos_token + m.role[0] + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}a{% endif %}"
)
IDS = ("int64", ("batch_size", "sequence_length"))
MASK = ("int64", ("batch_size", "total_length"))
SOURCE_MASK = ("int64", ("batch_size", "source_length"))
WEIGHTS = {
    "table": normal(VOCABULARY, WIDTH),
    "places": normal(CONTEXT, WIDTH),
    "head": normal(WIDTH, VOCABULARY),
    **{name: normal(WIDTH, WIDTH, seed=seed, scale=0.4) for seed, name in enumerate("QKVS")},
    "zero": 0,
    "one": 1,
    "first": [0],
    "second": [1],
    "third": [2],
    "last": [-1],
    "far": [1 << 40],
    "window": [-3],
    "low": np.float32(-1e9),
}


def write_json(path, **values):
    path.write_text(json.dumps(values))


def write_tokenizer(folder, template=TEMPLATE):
    tokenizers = require_module("tokenizers")
    by_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    vocabulary = {text: n for n, text in enumerate(sorted(by_bytes.alphabet()))}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = by_bytes, tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(["</s>", "<s>"])
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    write_json(folder / "tokenizer_config.json", **settings)


def _save(path, nodes, inputs, outputs, **more):
    read = {name for x in nodes for name in x.input}
    weights = {name: x for name, x in WEIGHTS.items() if name in read} | more
    onnx.save(make_model(nodes, inputs, weights, outputs), path)


def _folder(folder: Path, **config):
    folder.mkdir(parents=True, exist_ok=True)
    write_tokenizer(folder)
    write_json(folder / "config.json", n_positions=CONTEXT, eos_token_id=END, **config)
    return folder


def _projections(x, tag=""):
    return [node("MatMul", [x, name], name.lower() + tag) for name in "QKV"]


def _attend(keys, values, result, masked=False):
    scores = f"{result}.scores"
    return [
        node("Transpose", keys, f"{result}.t", perm=[0, 2, 1]),
        node("MatMul", ["q", f"{result}.t"], f"{result}.dot" if masked else scores),
        *[node("Where", ["visible", f"{result}.dot", "low"], scores)] * masked,
        node("Softmax", scores, f"{result}.weights"),
        node("MatMul", [f"{result}.weights", values], result),
    ]


def _head(*terms):
    return [node("Sum", ["x", *terms], "h"), node("MatMul", "h head", "logits")]


def genai(folder):
    """As onnxruntime-genai's builder writes a decoder, with the head's size left open."""
    cache = ("batch_size", 1, "past_sequence_length", "kv_cache_dim")
    past, present = ([f"{x}.0.key", f"{x}.0.value"] for x in ("past_key_values", "present"))
    nodes = [
        node("Gather", "table input_ids", "x"),
        *_projections("x"),
        node("ReduceSum", "attention_mask second", "count", keepdims=0),
        node("Sub", "count one", "end"),
        node("Cast", "end", "ends", to=onnx.TensorProto.INT32),
        node("Shape", "attention_mask", "shape"),
        node("Gather", "shape one", "length"),
        node("Cast", "length", "total", to=onnx.TensorProto.INT32),
        node(
            "GroupQueryAttention",
            ["q", "k", "v", *past, "ends", "total"],
            ["a", *present],
            domain="com.microsoft",
            num_heads=1,
            kv_num_heads=1,
        ),
        *_head("a"),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    inputs = {"input_ids": IDS, "attention_mask": MASK} | dict.fromkeys(past, cache)
    _save(folder / "tiny.onnx", nodes, inputs, ["logits", *present])
    write_tokenizer(folder)
    decoder = {"filename": "tiny.onnx", "head_size": WIDTH, "num_key_value_heads": 1}
    decoder |= {"num_hidden_layers": 1, "num_attention_heads": 1, "hidden_size": WIDTH}
    model = {"type": "llama", "vocab_size": VOCABULARY, "context_length": CONTEXT}
    model |= {"eos_token_id": [END], "pad_token_id": END, "decoder": decoder}
    write_json(folder / "genai_config.json", model=model, search={"do_sample": False})
    return folder


def optimum(folder, cached=True):
    """As Optimum writes a decoder: a concatenation, positions, and a mask made from them."""
    cache = {f"past_key_values.0.{x}": ("batch_size", "past", WIDTH) for x in ("key", "value")}
    present = ["present.0.key", "present.0.value"]
    joins = zip(cache, "kv", present)
    nodes = [
        node("Gather", "table input_ids", "word"),
        node("Gather", "places position_ids", "place"),
        node("Add", "word place", "x"),
        *_projections("x"),
        *(node("Concat", [a, b][1 - cached :], c, axis=1) for a, b, c in joins),
        node("CumSum", "attention_mask one", "counts", exclusive=1),
        node("Unsqueeze", "counts second", "columns"),
        node("Unsqueeze", "position_ids third", "rows"),
        node("LessOrEqual", "columns rows", "visible"),
        *_attend(*present, "a", masked=True),
        *_head("a"),
    ]
    inputs = {"input_ids": IDS, "attention_mask": MASK, "position_ids": IDS}
    inputs, outputs = (inputs | cache, ["logits", *present]) if cached else (inputs, ["logits"])
    _save(_folder(folder) / "model.onnx", nodes, inputs, outputs)
    return folder


def recurrent(folder):
    """Its state is the sum of all the tokens' vectors."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("CumSum", "x one", "sums"),
        node("Add", "sums past.0.recurrent", "a"),
        node("ReduceSum", "x second", "sum"),
        node("Add", "sum past.0.recurrent", "present.0.recurrent"),
        *_head("a"),
    ]
    inputs = {"input_ids": IDS, "past.0.recurrent": ("batch_size", 1, WIDTH)}
    _save(_folder(folder) / "model.onnx", nodes, inputs, ["logits", "present.0.recurrent"])
    return folder


def sliding(folder):
    """Its cache keeps three tokens. Each row of logits is right only if it is the last."""
    nodes = [
        node("Gather", "table input_ids", "x"),
        node("Concat", "past.0.key x", "all", axis=1),
        node("Slice", "all window far second", "present.0.key"),
        node("ReduceSum", "present.0.key second", "a"),
        *_head("a"),
    ]
    inputs = {"input_ids": IDS, "past.0.key": ("batch_size", "past", WIDTH)}
    _save(_folder(folder) / "model.onnx", nodes, inputs, ["logits", "present.0.key"])
    return folder


def _seq2seq_decoder(with_past):
    """With no causal mask, so that only the last row of logits is right."""
    past, present = (
        [f"{time}.0.{part}.{x}" for part in ("decoder", "encoder") for x in ("key", "value")]
        for time in ("past_key_values", "present")
    )
    nodes = [node("Gather", "table input_ids", "x"), *_projections("x")]
    nodes += [
        node("Concat", [old, new][1 - with_past :], joined, axis=1)
        for old, new, joined in zip(past, "kv", present)
    ]
    if not with_past:
        nodes += [
            node("MatMul", ["encoder_hidden_states", w], y) for w, y in zip("KV", present[2:])
        ]
    nodes += [
        node("Cast", "encoder_attention_mask", "flags", to=onnx.TensorProto.BOOL),
        node("Unsqueeze", "flags second", "visible"),
        *_attend(*present[:2], "a"),
        *_attend(*(past if with_past else present)[2:], "b", masked=True),
        *_head("a", "b"),
    ]
    inputs = {"input_ids": IDS, "encoder_attention_mask": SOURCE_MASK}
    source = ("batch_size", "source_length", WIDTH)
    if not with_past:
        return nodes, inputs | {"encoder_hidden_states": source}, ["logits", *present]
    inputs |= dict(zip(past, [("batch_size", "past", WIDTH)] * 2 + [source] * 2))
    return nodes, inputs, ["logits", *present[:2]]


def _branch(nodes, outputs, tag):
    """Its values get names of their own, and an output that it lacks is empty."""
    own = {name for x in nodes for name in x.output}
    empty = onnx.numpy_helper.from_array(np.zeros((0, 1, WIDTH), np.float32))
    nodes = nodes + [node("Constant", [], x, value=empty) for x in outputs if x not in own]
    for x in nodes:
        x.input[:] = [name + tag * (name in own) for name in x.input]
        x.output[:] = [name + tag for name in x.output]
    results = [
        helper.make_tensor_value_info(x + tag, onnx.TensorProto.FLOAT, None) for x in outputs
    ]
    return helper.make_graph(nodes, tag, [], results)


def seq2seq(folder, merged=False):
    """As Optimum writes T5. With `merged`, only the reference needs decoder_model.onnx."""
    _folder(folder, decoder_start_token_id=BEGIN)
    nodes = [node("Gather", "table input_ids", "x"), node("MatMul", "x S", "last_hidden_state")]
    _save(folder / "encoder_model.onnx", nodes, {"input_ids": IDS}, None)
    first, later = _seq2seq_decoder(False), _seq2seq_decoder(True)
    _save(folder / "decoder_model.onnx", *first)
    if not merged:
        _save(folder / "decoder_with_past_model.onnx", *later)
        return folder
    outputs = first[2]
    choice = node(
        "If",
        "use_cache_branch",
        outputs,
        then_branch=_branch(later[0], outputs, "!"),
        else_branch=_branch(first[0], outputs, "?"),
    )
    inputs = first[1] | later[1] | {"use_cache_branch": ("bool", (1,))}
    _save(folder / "decoder_model_merged.onnx", [choice], inputs, outputs, **WEIGHTS)
    return folder


class Reference:
    """ONNX Runtime on the whole sequence at once, so that no cache is involved."""

    def __init__(self, folder, source=None):
        (path,) = folder.glob("decoder_model.onnx" if source else "*.onnx")
        self._session, self._fixed = onnxruntime.InferenceSession(path), {}
        if source:
            encoder = onnxruntime.InferenceSession(folder / "encoder_model.onnx")
            (states,) = encoder.run(None, {"input_ids": np.int64([source])})
            mask = np.ones((1, len(source)), np.int64)
            self._fixed = {"encoder_hidden_states": states, "encoder_attention_mask": mask}

    def logits(self, tokens):
        ids = np.int64([tokens])
        known = self._fixed | {"input_ids": ids, "attention_mask": np.ones_like(ids)}
        known["position_ids"] = np.arange(len(tokens))[None]
        sizes = {"batch_size": 1, "kv_cache_dim": WIDTH, "past": 0, "past_sequence_length": 0}
        feeds = {
            x.name: known[x.name]
            if x.name in known
            else np.zeros([sizes.get(dim, dim) for dim in x.shape], np.float32)
            for x in self._session.get_inputs()
        }
        return self._session.run(["logits"], feeds)[0][0, -1]

    def greedy(self, prompt, count):
        tokens = list(prompt)
        while len(tokens) < len(prompt) + count and tokens[len(prompt) :][-1:] != [END]:
            tokens.append(int(self.logits(tokens).argmax()))
        return tokens[len(prompt) :]
