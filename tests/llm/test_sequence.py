import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

import tilewright as tw
from tests.llm import folders
from tests.models import assert_close
from tilewright.llm.networks import Network

TOKENS = np.random.default_rng(0).integers(0, 256, folders.CONTEXT).tolist()
FORMS = [
    folders.genai,
    folders.recurrent,
    folders.sliding,
    pytest.param(partial(folders.seq2seq, merged=True), id="merged"),
    pytest.param(folders.optimum, marks=pytest.mark.slow),
    pytest.param(partial(folders.optimum, cached=False), id="uncached", marks=pytest.mark.slow),
    pytest.param(folders.seq2seq, marks=pytest.mark.slow),
]


@pytest.mark.parametrize("write", FORMS)
def test_logits_are_those_of_the_whole_sequence_however_it_was_made(write, load, tmp_path):
    folder = write(tmp_path)
    source = TOKENS[-7:] if (folder / "encoder_model.onnx").exists() else None
    model, reference = load(folder, chunk_size=4), folders.Reference(folder, source)

    def feed(sequence, tokens):
        before = sequence.tokens
        got = sequence.feed(tokens)
        assert sequence.tokens == before + tokens
        assert got.shape == (folders.VOCABULARY,)
        assert_close([got], [reference.logits(before + tokens)])

    sequence = model.start(source)
    for part in (TOKENS[:9], TOKENS[9:10], TOKENS[10:18]):
        feed(sequence, part)
    other = sequence.copy()
    sequence.truncate(11)
    feed(sequence, TOKENS[30:32])
    feed(other, TOKENS[40:41])
    sequence.truncate(0)
    feed(sequence, TOKENS[50:51])
    prompt = [folders.BEGIN] if source else model.encode("Hi")
    answer = model.generate("Hi", raw=True, max_tokens=6)
    want = folders.Reference(folder, source and model.encode("Hi")).greedy(prompt, 6)
    assert ("".join(answer), answer.tokens) == (model.decode(want), want)


def test_only_the_last_chunk_gets_logits_and_only_one_row(model, monkeypatch):
    run, rows = Network.run, []

    def watched(self, step, *rest):
        outputs = run(self, step, *rest)
        rows.append((len(step.tokens), outputs[0].shape[1]))
        return outputs

    monkeypatch.setattr(Network, "run", watched)
    model.start().feed(TOKENS[:19])
    assert rows == [(8, 0), (8, 0), (3, 1)]


def test_an_interrupted_prompt_leaves_no_trace(model, reference, monkeypatch):
    sequence, run = model.start(), Network.run
    sequence.feed(TOKENS[:5])

    def interrupted(self, step, *rest):
        if step.past > 15:
            raise KeyboardInterrupt
        return run(self, step, *rest)

    monkeypatch.setattr(Network, "run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sequence.feed(TOKENS[50:80])
    assert_close([sequence.feed(TOKENS[5:7])], [reference.logits(TOKENS[:7])])


def test_passing_the_context_length_loses_nothing(model, reference):
    sequence = model.start()
    sequence.feed(TOKENS[:90])
    with pytest.raises(tw.Error, match="97 tokens are more than the context length of 96"):
        sequence.feed(TOKENS[:7])
    assert_close([sequence.feed(np.int32([TOKENS[90:]]))], [reference.logits(TOKENS)])


@pytest.mark.parametrize("ids", [[], "text", [1.5], [[1], [2]], [[1], [2, 3]], [-1], [258], None])
def test_wrong_tokens_are_refused(model, ids):
    with pytest.raises(tw.Error, match="token"):
        model.start().feed(ids)


def test_threads_share_a_model(model, reference):
    def last_logits(start):
        sequence = model.start()
        return [sequence.feed(token) for token in TOKENS[start : start + 40]][-1]

    with ThreadPoolExecutor(4) as pool:
        got = list(pool.map(last_logits, range(8)))
    assert_close(got, [reference.logits(TOKENS[n : n + 40]) for n in range(8)])


def test_a_warm_start_imports_no_compiler_and_feeding_no_tokenizer(model, folder):
    script = """if True:
        import sys
        from tilewright import llm

        llm.load(sys.argv[1]).start().feed([1, 2])
        print({"onnx", "xdsl", "tokenizers", "jinja2", "huggingface_hub"} & {*sys.modules})
    """
    assert subprocess.check_output([sys.executable, "-c", script, folder], text=True) == "set()\n"


@pytest.mark.cuda
@pytest.mark.slow
def test_on_a_gpu(load, folder, reference):
    sequence = load(folder, "cuda", chunk_size=4).start()
    got = [sequence.feed(TOKENS[:6]), sequence.feed(TOKENS[6])]
    assert_close(got, [reference.logits(TOKENS[:6]), reference.logits(TOKENS[:7])])
