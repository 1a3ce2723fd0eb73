"""Parsing of symbolic integers. `str` prints them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from xdsl.utils.mlir_lexer import MLIRTokenKind

from tilewright.dialects.symbolic.polynomial import Dim, var
from tilewright.dialects.symbolic.ranges import maximum, minimum

if TYPE_CHECKING:
    from xdsl.parser import AttrParser


def parse_loop_variable(parser: AttrParser) -> str | None:
    token = parser._parse_optional_token(MLIRTokenKind.PERCENT_IDENT)  # pyright: ignore[reportPrivateUsage]
    return None if token is None else token.text


def parse_optional_text(parser: AttrParser) -> str | None:
    """A string literal. xDSL takes one for bytes if it has an escape and is not all ASCII."""
    data = parser.parse_optional_bytes_literal()
    return parser.parse_optional_str_literal() if data is None else data.decode(errors="replace")


def parse_text(parser: AttrParser) -> str:
    return parser.expect(lambda: parse_optional_text(parser), "expected a string")


def _factor(parser: AttrParser) -> Dim:
    if parser.parse_optional_punctuation("-"):
        return -_factor(parser)
    if parser.parse_optional_punctuation("("):
        inner = parse_dim(parser)
        parser.parse_punctuation(")")
        return inner
    if parser.parse_optional_punctuation("?"):
        return var("?" + parser.parse_identifier())
    if (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        return number if number <= 1 << 63 else parser.raise_error("integers have 64 bits")
    if (function := parser.parse_optional_keyword_in(("min", "max"))) is not None:
        with parser.in_parens():
            a = parse_dim(parser)
            parser.parse_punctuation(",")
            b = parse_dim(parser)
        return minimum(a, b) if function == "min" else maximum(a, b)
    name = (
        parse_loop_variable(parser)
        or parser.parse_optional_identifier()
        or parse_optional_text(parser)
    )
    return var(name) if name else parser.raise_error("expected an integer expression")


def _term(parser: AttrParser) -> Dim:
    value = _factor(parser)
    while True:
        if parser.parse_optional_punctuation("*"):
            value = value * _factor(parser)
        elif (operator := parser.parse_optional_keyword_in(("floordiv", "mod"))) is not None:
            if (divisor := _factor(parser)) == 0:
                parser.raise_error("division by zero")
            value = value // divisor if operator == "floordiv" else value % divisor
        else:
            return value


def parse_dim(parser: AttrParser) -> Dim:
    value = _term(parser)
    while True:
        if parser.parse_optional_punctuation("+"):
            value = value + _term(parser)
        elif parser.parse_optional_punctuation("-"):
            value = value - _term(parser)
        else:
            return value


def parse_dims(parser: AttrParser) -> tuple[Dim, ...]:
    square = parser.Delimiter.SQUARE
    return tuple(parser.parse_comma_separated_list(square, lambda: parse_dim(parser)))


def dims_text(dims: Iterable[Dim]) -> str:
    return f"[{', '.join(map(str, dims))}]"
