"""Renders a chat template as transformers does. It is a stranger's text, so it runs in a sandbox.

Importing transformers' own function for this would import PyTorch, wherever that is installed.
"""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, TemplateError, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from tilewright.errors import Error
from tilewright.progress import printable


class _GenerationTag(Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


class _Namespace(Namespace):
    """Its entries are its attributes, so a template must not set those that Python looks up."""

    def __setitem__(self, name: str, value: Any) -> None:
        if name.startswith("_"):
            raise SecurityError(f"a namespace cannot hold {name!r}")
        super().__setitem__(name, value)


# A template gets functions, since it could call the methods of a class on objects of its choice.
def _namespace(*entries: Any, **named: Any) -> Namespace:
    made = _Namespace()
    for name, value in _dict(*entries, **named).items():
        made[name] = value
    return made


def _dict(*entries: Any, **named: Any) -> dict[str, Any]:
    return dict(*entries, **named)


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _now(form: str) -> str:
    return datetime.now().strftime(form)


def _json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter would escape HTML."""
    allowed = {x: options[x] for x in ("indent", "separators", "sort_keys") if x in options}
    return json.dumps(value, ensure_ascii=ensure_ascii, **allowed)


@lru_cache(maxsize=8)
def _compiled(text: str) -> Template:
    sandbox: Any = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = _json
    sandbox.globals = {
        "range": sandbox.globals["range"],
        "dict": _dict,
        "namespace": _namespace,
        "raise_exception": _refuse,
        "strftime_now": _now,
    }
    return sandbox.from_string(text)


def render(
    template: str, messages: Sequence[Mapping[str, Any]], special_tokens: Mapping[str, str]
) -> str:
    try:
        return _compiled(template).render(
            special_tokens,
            messages=messages,
            add_generation_prompt=True,
            tools=None,
            documents=None,
        )
    except Exception as error:  # A template can cause nearly any.
        raise Error(
            f"the chat template failed: {printable(str(error))}; change the messages, or pass a "
            "prompt that you have formatted with raw=True (--raw)"
        ) from None
