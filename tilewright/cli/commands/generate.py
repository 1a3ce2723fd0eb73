"""`tilewright generate`"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Annotated, Any

import typer

import tilewright as tw
from tilewright.progress import printable

_SAMPLING = "Sampling, by default as the model's config says"
_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def _sampling(meaning: str) -> Any:
    return typer.Option(help=meaning, rich_help_panel=_SAMPLING, show_default=False)


def command(
    folder: Annotated[
        str, typer.Argument(help="A model's folder or Hugging Face name.", show_default=False)
    ],
    prompt: Annotated[
        str | None,
        typer.Argument(help="- reads standard input. With none, it chats.", show_default=False),
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Use no chat template.")] = False,
    max_tokens: Annotated[int | None, typer.Option(min=0, help="The most in one answer.")] = None,
    stop: Annotated[
        list[str] | None, typer.Option(help="End the answer before this text. Repeatable.")
    ] = None,
    temperature: Annotated[float | None, _sampling("0 takes the likeliest token.")] = None,
    top_k: Annotated[int | None, _sampling("Draw from this many tokens; 0 for all.")] = None,
    top_p: Annotated[float | None, _sampling("Draw from this share of the probability.")] = None,
    repetition_penalty: Annotated[float | None, _sampling("1 is none.")] = None,
    seed: Annotated[int | None, _sampling("Makes the draws repeatable.")] = None,
    variant: Annotated[str, typer.Option(help="q4 picks model_q4.onnx.", show_default=False)] = "",
    context_length: Annotated[
        int | None, typer.Option(min=1, help="In place of the config's.")
    ] = None,
    target: Annotated[str, typer.Option(help="What to compile for.")] = "llvm",
) -> None:
    """Generate text with a language model, or chat with it."""
    if raw and system is not None:
        raise tw.Error("--raw uses no chat template, so it has no place for --system; drop one")
    model = tw.llm.load(folder, target, variant=variant, context_length=context_length)
    chats = system is not None or (not raw and model.has_chat_template)
    answer = partial(
        model.chat(system).send if chats else partial(model.generate, raw=True),
        max_tokens=max_tokens,
        stop=stop or None,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        repetition_penalty=repetition_penalty,
        seed=seed,
    )
    if prompt is None:
        _converse(answer)
    else:
        _show(answer(_read(sys.stdin.read) if prompt == "-" else prompt))


def _read(read: Callable[[], str]) -> str:
    try:
        return read()
    except UnicodeDecodeError as error:
        raise tw.Error(f"standard input is not {error.encoding} text; convert it") from None


def _converse(answer: Callable[[str], tw.llm.Generation]) -> None:
    """Each line is a message. At a terminal, neither an error nor Ctrl-C in an answer ends it."""
    if not sys.stdin.isatty():
        while line := _read(sys.stdin.readline):
            if line.strip():
                _show(answer(line.rstrip("\r\n")))
        return
    with suppress(ImportError):
        import readline  # noqa: F401  # pyright: ignore[reportUnusedImport]
    print("Ctrl-C stops an answer, and Ctrl-D ends the chat.", file=sys.stderr)
    with suppress(EOFError):
        while True:
            if (line := _read(partial(input, "> "))).strip():
                try:
                    with suppress(KeyboardInterrupt):
                        _show(answer(line))
                except tw.Error as error:
                    print(f"error: {error}", file=sys.stderr)
    print()


def _show(generation: tw.llm.Generation) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    try:
        for piece in generation:
            if sys.stdout.isatty():  # A model must not control the terminal.
                piece = _CONTROLS.sub(lambda found: printable(found[0]), piece)
            print(piece.encode(encoding, "replace").decode(encoding), end="", flush=True)
    finally:
        print(flush=True)
        if generation.tokens:
            print(_speed(generation), file=sys.stderr)


def _speed(done: tw.llm.Generation) -> str:
    """The first token of an answer comes with the prompt, and counts towards its time."""
    text = f"prompt: {done.prompt_tokens} tokens"
    text += f" after {done.reused_tokens} reused" if done.reused_tokens else ""
    text += f", {done.prompt_tokens / done.prompt_seconds:.0f} tokens/s"
    text += f"; answer: {len(done.tokens)} tokens"
    return text + (
        f", {(len(done.tokens) - 1) / done.seconds:.1f} tokens/s" if done.seconds else ""
    )
