"""Generated ids to text, one token at a time, with stop strings."""

import codecs
from collections.abc import Sequence

from skerry.text.tokenizer import Tokenizer


class Detokenizer:
    """One sequence's text. `push` each token until `stop_string` is set or the sequence ends, then call `finish`."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), stop: Sequence[str] = ()) -> None:
        """`stop` holds strings that are not empty."""
        self.stop_string: str | None = None  # the one that ended the text
        self._tokenizer = tokenizer
        self._searches = [_StopSearch(string) for string in stop]
        self._held = ""  # text that may yet turn out to begin a stop string
        self._characters = codecs.getincrementaldecoder("utf-8")(errors="replace")
        self._previous: int | None = None
        for token in prompt[-3:]:  # a prompt given as ids may end up to three bytes into a character
            self._decode(int(token))

    def push(self, token: int) -> str:
        """The text that this token makes certain, which may be empty."""
        return self._release(self._decode(token))

    def finish(self) -> str:
        """The text held back at the end: the start of a stop string that never came, or of a character."""
        text = self._release(self._characters.decode(b"", final=True)) + self._held
        self._held = ""
        return text

    def _decode(self, token: int) -> str:
        piece = self._tokenizer.piece(token, self._previous)
        self._previous = token
        return self._characters.decode(piece)

    def _release(self, fresh: str) -> str:
        if not self._searches:
            return fresh
        if self.stop_string:
            return ""
        text = self._held + fresh
        ends = [(end, -len(search.string)) for search in self._searches if (end := search.advance(fresh))]
        if ends:
            # The first to end wins, and then the longest, so the result does not depend on how the text was split.
            end, back = min(ends)
            certain = len(self._held) + end + back
            self.stop_string, self._held = text[certain : certain - back], ""
        else:
            certain = len(text) - max(search.matched for search in self._searches)
            self._held = text[certain:]
        return text[:certain]


class _StopSearch:
    """A Knuth-Morris-Pratt search, so a character costs the same whatever has come before it."""

    def __init__(self, string: str) -> None:
        self.string = string
        self.matched = 0  # how much of the string the text now ends with
        self._borders = [0, 0]  # for each length matched, the next shorter match
        for character in string[1:]:
            self._borders.append(self._extend(self._borders[-1], character))

    def advance(self, text: str) -> int:
        """How far into `text` the string ends, or 0 if it does not."""
        if self.matched or self.string[0] in text:
            for end, character in enumerate(text, 1):
                self.matched = self._extend(self.matched, character)
                if self.matched == len(self.string):
                    return end
        return 0

    def _extend(self, matched: int, character: str) -> int:
        while matched and self.string[matched] != character:
            matched = self._borders[matched]
        return matched + (self.string[matched] == character)
