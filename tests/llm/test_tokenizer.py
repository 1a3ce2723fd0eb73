import json

import pytest

import tilewright as tw
from tests.llm.folders import TEMPLATE, write_json, write_tokenizer
from tilewright.llm.tokenizer import Tokenizer

MESSAGES = [{"role": "user", "content": "{{ 1 }}<é>"}]


def rendered(folder):
    tokenizer = Tokenizer(folder)
    return tokenizer.decode(tokenizer.encode_chat(MESSAGES))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("chat_template.jinja", "\ufeff" + TEMPLATE + "\r\n"),
        ("chat_template.json", json.dumps({"chat_template": TEMPLATE})),
        (
            "tokenizer_config.json",
            json.dumps({"chat_template": [{"name": "default", "template": TEMPLATE}]}),
        ),
    ],
)
def test_a_template_is_found_wherever_it_was_saved(tmp_path, name, text):
    write_tokenizer(tmp_path, "an older one")
    tokens = {"bos_token": {"content": "<s>"}, "eos_token": "</s>"}
    write_json(tmp_path / "special_tokens_map.json", **tokens)
    (tmp_path / name).write_bytes(text.encode())
    tokenizer = Tokenizer(tmp_path)
    assert tokenizer.encode_chat(MESSAGES) == tokenizer.encode("<s>u{{ 1 }}<é></s><s>a")


def test_a_template_has_what_transformers_gives_it(tmp_path):
    template = """\
    {% set state = namespace(count=0) %}
    {% for n in range(9) %}{% set state.count = n %}{% if n == 2 %}{% break %}{% endif %}
    {% endfor %}
    {% generation %}{{ dict(a=messages[0].content) | tojson }}{{ state.count }}{% endgeneration %}
{{ strftime_now('%%') }}"""
    write_tokenizer(tmp_path, template)
    assert rendered(tmp_path) == '{"a": "{{ 1 }}<é>"}2%'


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("{{ raise_exception('roles must alternate') }}", "roles must alternate"),
        ("{% if %}", "Expected an expression"),
        ("{{ range.__globals__.keys() }}", "unsafe"),
        ("{{ messages.clear() }}", "unsafe"),
        ("{% set n = namespace() %}{% set n.__class__ = 1 %}", "cannot hold"),
        ("{% include 'tokenizer.json' %}", "no loader"),
    ],
)
def test_a_template_stays_in_its_sandbox_and_fails_clearly(tmp_path, template, message):
    write_tokenizer(tmp_path, template)
    with pytest.raises(tw.Error, match=f"the chat template failed: .*{message}"):
        rendered(tmp_path)


def test_saved_truncation_does_not_cut_a_prompt(tmp_path):
    write_tokenizer(tmp_path)
    path = tmp_path / "tokenizer.json"
    cut = {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0}
    write_json(path, **json.loads(path.read_text()) | {"truncation": cut})
    assert len(Tokenizer(tmp_path).encode("abcdef")) == 6
