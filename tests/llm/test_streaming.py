import pytest

from tests.conftest import require_module
from tests.llm.folders import write_tokenizer
from tilewright.llm.streaming import Detokenizer, Stops
from tilewright.llm.tokenizer import Tokenizer


def test_a_character_comes_whole_once_its_last_byte_has(tmp_path):
    write_tokenizer(tmp_path)
    tokenizer = Tokenizer(tmp_path)
    stream = Detokenizer(tokenizer.decode, tokenizer.encode("大小"))
    pieces = [stream.add(token) for token in tokenizer.encode("aß🙂大")[:-1]]
    assert pieces == ["a", "", "ß", "", "", "", "🙂", "", ""]
    assert stream.rest() == "\N{REPLACEMENT CHARACTER}"


def test_a_word_keeps_its_space_except_at_the_start():
    tokenizers = require_module("tokenizers")
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({"▁a": 0, "▁b": 1}, []))
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.add_special_tokens(["<s>"])
    for before, want in ([], ["a", "", " b"]), ([1], [" a", "", " b"]):
        stream = Detokenizer(tokenizer.decode, before)
        assert [stream.add(token) for token in (0, 2, 1)] == want


@pytest.mark.parametrize(
    ("pieces", "want", "found"),
    [
        (["x a", "a", "ab y"], ["x ", "", "a"], True),
        (["xa", "c", "a"], ["x", "ac", "a"], False),
        (["xENDaab"], ["x"], True),
    ],
)
def test_a_stop_string_may_span_pieces(pieces, want, found):
    stops = Stops(["aab", "END"])
    got = [stops.add(piece, n == len(pieces)) for n, piece in enumerate(pieces, 1)]
    assert (got, stops.found) == (want, found)


@pytest.mark.parametrize("prompt", ["大小", "🙂\n"])
def test_a_prompt_may_end_in_characters_that_are_spelled_in_bytes(prompt):
    """As in Llama 2 and Mistral, where even a newline is such a byte."""
    tokenizers = require_module("tokenizers")
    vocabulary = {f"<0x{n:02X}>": n for n in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    stream = Detokenizer(tokenizer.decode, list(prompt.encode()))
    assert [stream.add(byte) for byte in "\n大".encode()] == ["\n", "", "", "大"]
