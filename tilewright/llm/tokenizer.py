"""Text to tokens and back, with Hugging Face's tokenizers."""

import codecs
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from tilewright.errors import Error
from tilewright.extras import import_extra, missing_extra
from tilewright.llm.config import read_file, read_json
from tilewright.runtime.host.footprint import release_free_heap

Message = Mapping[str, Any]


def _text_in(path: Path) -> str:
    try:
        return read_file(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise Error(f"{path} is not UTF-8 ({error}); save it so, or download it again") from None


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        tokenizers = import_extra("tokenizers", "llm", need := "text needs the package tokenizers")
        if not hasattr(tokenizers.Tokenizer, "decode"):
            raise missing_extra("llm", need, "from 1.0 on, it has another interface")
        if not (path := folder / "tokenizer.json").is_file():
            raise Error(
                f"{folder} has no tokenizer.json; write it with transformers' "
                "AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER)"
            )
        data = read_file(path).removeprefix(codecs.BOM_UTF8)
        try:
            self._inner = tokenizers.Tokenizer.from_buffer(data)
        except Exception as error:  # It raises nothing narrower.
            raise Error(
                f"cannot read {path} ({error}); download it again, or upgrade tokenizers"
            ) from None
        release_free_heap()  # Most of what the parser took.
        # A file keeps these from the last call before it was saved.
        self._inner.no_truncation()
        self._inner.no_padding()
        files = ("special_tokens_map.json", "tokenizer_config.json")
        entries = (entry for name in files for entry in read_json(folder / name).items())
        self._settings = {key: value for key, value in entries if value is not None}

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
            return self._inner.encode(text, add_special_tokens=add_special_tokens).ids
        except Exception as error:
            raise Error(f"cannot turn the text into tokens: {error}") from None

    def decode(self, tokens: Sequence[int]) -> str:
        return self._inner.decode(tokens, skip_special_tokens=True)

    @cached_property
    def _special_tokens(self) -> dict[str, str]:
        """Such as `bos_token`. Each is saved as a string, or as an object that has one."""
        found: dict[str, str] = {}
        for key, value in self._settings.items():
            text = cast(Message, value).get("content") if isinstance(value, dict) else value
            if key.endswith("_token") and isinstance(text, str):
                found[key] = text
        return found

    @property
    def end_token(self) -> int | None:
        text = self._special_tokens.get("eos_token")
        return None if text is None else self._inner.token_to_id(text)

    def hidden_token(self, text: str) -> int | None:
        """The special token that is spelled so. `decode` leaves those out."""
        token = self._inner.token_to_id(text.encode(errors="replace").decode())
        return None if token is None or self.decode([token]) else token

    @cached_property
    def template(self) -> str | None:
        """The chat template, from any of the three places in which transformers has saved it."""
        if (path := self._folder / "chat_template.jinja").is_file():
            return _text_in(path)
        settings = self._settings | read_json(self._folder / "chat_template.json")
        found: Any = settings.get("chat_template")
        if isinstance(found, list):
            named = (cast(Message, x) for x in cast(list[Any], found) if isinstance(x, dict))
            found = next((x.get("template") for x in named if x.get("name") == "default"), False)
        if not isinstance(found, str | None):
            raise Error(
                f"the chat_template in {self._folder} is no text, and has none named 'default'; "
                "save the one to use as chat_template.jinja"
            )
        return found or None

    def encode_chat(self, messages: Sequence[Message]) -> list[int]:
        """The tokens of a conversation, up to where the assistant's next answer begins."""
        if self.template is None:
            raise Error(f"{self._folder} has no chat template; pass the prompt as one string")
        import_extra("jinja2", "llm", "a chat template needs Jinja")
        from tilewright.llm.templates import render

        text = render(self.template, messages, self._special_tokens)
        return self.encode(text, add_special_tokens=False)  # The template writes them.
