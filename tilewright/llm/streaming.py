"""Turns tokens into pieces of text as they come. A piece is never taken back."""

from collections.abc import Callable, Sequence

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_CONTEXT = 4
"""How many tokens of the prompt are kept. The longest character takes this many bytes."""


class Detokenizer:
    """A token's text depends on its neighbours: it may be part of a character, and it loses its
    space at the start of a text. So new tokens are decoded together with those just before.
    """

    def __init__(self, decode: Callable[[Sequence[int]], str], before: Sequence[int]) -> None:
        self._decode = decode
        self._before, self._waiting = list(before[-_CONTEXT:]), list[int]()
        # After part of a character, SentencePiece's decoder spoils all the bytes that follow.
        while self._before and decode(self._before).startswith(_INCOMPLETE):
            del self._before[0]

    def add(self, token: int) -> str:
        self._waiting.append(token)
        piece = self.rest()
        if not piece or piece.endswith(_INCOMPLETE):
            return ""
        self._before, self._waiting = self._waiting, []
        return piece

    def rest(self) -> str:
        """The text of the tokens that are held back."""
        known, whole = self._decode(self._before), self._decode(self._before + self._waiting)
        return whole[len(known) :] if whole.startswith(known) else self._decode(self._waiting)


class Stops:
    """Holds back the text that may turn out to begin a stop string."""

    def __init__(self, strings: Sequence[str]) -> None:
        self._strings = strings
        self._held = ""
        self.found = False

    def add(self, piece: str, is_last: bool = False) -> str:
        text = self._held + piece
        places = [at for stop in self._strings if (at := text.find(stop)) >= 0]
        self.found = bool(places)
        if not places and not is_last:
            open_ends = ((stop, at) for stop in self._strings for at in range(len(text)))
            places = [at for stop, at in open_ends if stop.startswith(text[at:])]
        end = min(places, default=len(text))
        self._held = text[end:]
        return text[:end]
