"""Rewrites the two parts of CUDA C that no header can make g++ understand.

`build_kernels.py` runs a copy, with only the standard library at hand.
"""

import re

_STRINGS = r'(?:"(?:[^"\\]|\\.)*"(?:\s|^#.*$)*)+'
_ASM = re.compile(rf"\basm\s*(?:volatile\s*)?\(\s*({_STRINGS})([^;]*)\)\s*;", re.MULTILINE)
_LINE_MARKER = re.compile(r"^#.*$", re.MULTILINE)


def dynamic_shared(source: str) -> str:
    """An `extern __shared__` array becomes a pointer to the memory that the launch asked for."""
    array = r"extern __shared__ (?:__align__\(\d+\) )?([\w ]+?) (\w+)\[\];"
    return re.sub(array, r"\1* const \2 = (\1*)sim::dynamic_shared();", source)


def _operands(text: str) -> list[tuple[str, str]]:
    """The constraint and the expression of each operand, as in `"=r"(x[0])`."""
    found, position = list[tuple[str, str]](), 0
    while opening := re.compile(rf"({_STRINGS})\(").search(text, position):
        depth, position = 1, opening.end()
        while depth:
            depth += {"(": 1, ")": -1}.get(text[position], 0)
            position += 1
        found.append((re.sub(r'[\s"]', "", opening[1]), text[opening.end() - 1 : position]))
    return found


def _call(statement: re.Match[str]) -> str:
    template = "".join(re.findall(r'"([^"]*)"', _LINE_MARKER.sub("", statement[1])))
    if not template.endswith(";"):  # The C library's headers name symbols with `asm`.
        return statement[0]
    opcode, _, arguments = template.removesuffix(";").partition(" ")
    operands = _operands(_LINE_MARKER.sub("", statement[2]))
    first = re.match(r"\s*(\{.*?\}|[^,]*)", arguments)
    assert first is not None

    def operand(number: re.Match[str]) -> str:
        constraint, expression = operands[int(number[1])]
        is_result = constraint[0] in "=+" and number.start() < first.end()
        return "&" * is_result + expression

    passed = re.sub(r"%(\d+)", operand, re.sub(r"[\[\]]", " ", arguments)).replace("\n", " ")
    # Keeping the statement's lines keeps the line numbers in later messages right.
    rest = "".join(f"\n{x}" if x.startswith("#") else "\n" for x in statement[0].split("\n")[1:])
    return f"ptx::{opcode.replace('.', '_')}({passed});{rest}"


def inline_ptx(source: str) -> str:
    """Each instruction becomes a call of its model in `include/ptx.h`.

    The model is named after the opcode, and takes the operands in the order of the PTX text, with
    results by address. So a mistake in that text is simulated too.
    """
    return _ASM.sub(_call, source)
