import shutil
import signal
from pathlib import Path

import pytest

import tilewright as tw
from tests.conftest import require_module
from tests.llm import folders
from tests.llm.folders import write_json
from tilewright.llm.sampling import Sampler
from tilewright.llm.streaming import Stops
from tilewright.llm.tokenizer import Tokenizer


def user(text):
    return {"role": "user", "content": text}


def test_a_string_is_a_users_message(model, reference):
    prompt = model.encode("<s>uWhy?</s><s>a")
    answer = model.generate("Why?", max_tokens=20)
    assert "".join(answer) == answer.text == model.decode(want := reference.greedy(prompt, 20))
    assert (answer.tokens, answer.prompt_tokens) == (want, len(prompt))


def test_an_answer_ends_before_a_stop_string_or_at_an_end_token(model, load, folder, tmp_path):
    text = "".join(whole := model.generate("Why?", max_tokens=20))
    assert whole.finish_reason == "max_tokens"
    stopped = model.generate("Why?", stop=["never", text[6:9]])
    assert ("".join(stopped), stopped.finish_reason) == (text[: text.index(text[6:9])], "stop")
    shutil.copytree(folder, tmp_path / "m")
    ends = [whole.tokens[5], folders.END]
    write_json(tmp_path / "m/genai_config.json", model={"eos_token_id": ends, "head_size": 16})
    list(ended := load(tmp_path / "m").generate("Why?"))
    kept = whole.tokens[: whole.tokens.index(ends[0])]
    assert (ended.text, ended.finish_reason) == (model.decode(kept), "end")


def test_a_special_token_may_be_a_stop_string(model, monkeypatch):
    for stop, want in ("<s>", ("ab", "stop")), ("a<s>", ("abc", "end")):
        script = iter(model.encode("ab<s>c</s>"))
        monkeypatch.setattr(Sampler, "choose", lambda *_, script=script: next(script))
        answer = model.generate("Why?", stop=stop)
        assert ("".join(answer), answer.finish_reason) == want


def test_a_greedy_models_top_k_of_one_does_not_undo_a_temperature(model, load, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "m")
    search = {"do_sample": False, "top_k": 1}
    write_json(tmp_path / "m/genai_config.json", model={"head_size": 16}, search=search)
    options = {"temperature": 9.0, "seed": 1, "max_tokens": 9}
    texts = ["".join(x.generate("Hi", **options)) for x in (load(tmp_path / "m"), model)]
    assert texts[0] == texts[1] != "".join(model.generate("Hi", max_tokens=9))


def test_the_models_defaults_apply_and_a_seed_repeats(model, load, folder, tmp_path):
    shutil.copytree(folder, tmp_path / "m")
    settings = {"temperature": 9.0, "top_k": 30, "top_p": 0.9}
    write_json(tmp_path / "m/genai_config.json", model={"head_size": 16})
    write_json(tmp_path / "m/generation_config.json", do_sample=True, max_new_tokens=9, **settings)
    sampling = load(tmp_path / "m")

    def text(model, **options):
        return "".join(model.generate("Hi", **options))

    assert text(sampling, seed=1) == text(model, seed=1, max_tokens=9, **settings)
    assert text(sampling, seed=1) != text(sampling, seed=2)
    assert text(sampling, temperature=0) == text(model, max_tokens=9, seed=2)


def test_a_chat_reads_only_what_is_new(model, reference):
    chat = model.chat("Be brief.")
    list(first := chat.send("One", max_tokens=5))
    asked = [*chat.messages, user("Two")]
    assert [x["content"] for x in asked] == ["Be brief.", "One", first.text, "Two"]
    list(second := chat.send("Two", max_tokens=5))
    assert second.tokens == reference.greedy(model.encode(asked), 5)
    assert second.reused_tokens >= first.prompt_tokens
    assert second.reused_tokens + second.prompt_tokens == len(model.encode(asked))
    del chat.messages[1:]
    list(third := chat.send("Three", max_tokens=5))
    assert third.tokens == reference.greedy(model.encode([asked[0], user("Three")]), 5)


def test_an_unfinished_answer_ends_at_the_next_message(model):
    chat = model.chat()
    piece = next(first := chat.send("One"))
    list(chat.send("Two", max_tokens=2))
    assert (list(first), first.finish_reason) == ([], "closed")
    assert chat.messages[1]["content"] == piece


def test_an_answer_goes_on_after_ctrl_c_with_no_text_missing(model, monkeypatch):
    def interrupted(self, *arguments):
        signal.raise_signal(signal.SIGINT)
        return add(self, *arguments)

    want, add = "".join(model.generate("Why?", max_tokens=9)), Stops.add
    answer = model.generate("Why?", max_tokens=9)
    monkeypatch.setattr(Stops, "add", interrupted)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for _ in range(9):
            with pytest.raises(KeyboardInterrupt):
                next(answer)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (answer.text, answer.finish_reason) == (want, "max_tokens")


def test_a_chat_survives_the_context_length(load, folder, reference):
    model = load(folder, context_length=16)
    chat, pieces = model.chat(), []
    with pytest.raises(tw.Error, match="more than the context length of 16"):
        chat.send("x" * 20)
    assert chat.messages == []
    with pytest.raises(tw.Error, match="reached the context length of 16"):
        pieces.extend(chat.send("Why?"))
    prompt = model.encode([user("Why?")])
    want = model.decode(reference.greedy(prompt, 17 - len(prompt)))
    assert "".join(pieces) == chat.messages[1]["content"] == want


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (5, {}, "a prompt must be a string"),
        (["Hi"], {}, "a list of messages"),
        ("", {"raw": True}, "no tokens"),
        ("\udc80", {}, "cannot turn the text into tokens"),
        ("Hi", {"max_new_tokens": 3}, "no option 'max_new_tokens'; .* max_tokens"),
        ("Hi", {"max_tokens": -1}, "max_tokens must be at least 0"),
        ("Hi", {"temperature": -1}, "temperature must be at least 0"),
        ("Hi", {"top_p": 90}, "top_p must be at least 0 and at most 1"),
        ("Hi", {"top_k": 0.5}, "top_k must be a whole number"),
        ("Hi", {"stop": [""]}, "none of them empty"),
    ],
)
def test_a_wrong_argument_is_refused_at_once(model, prompt, options, message):
    with pytest.raises(tw.Error, match=message):
        model.generate(prompt, **options)


@pytest.mark.slow
def test_a_published_tokenizer_and_template_agree_with_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    theirs = require_module("transformers").AutoTokenizer.from_pretrained(name)
    folder = require_module("huggingface_hub").snapshot_download(name, allow_patterns="*.json")
    messages = [user("Größe 大小?"), {"role": "assistant", "content": " Yes.\n"}, user("🙂")]
    want = theirs.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert Tokenizer(Path(folder)).encode_chat(messages) == want
