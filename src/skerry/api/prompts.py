"""From what a user gives as a prompt to ids that the engine can trust."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from skerry.engine.arguments import whole_number
from skerry.errors import SkerryError
from skerry.text import Text

Ids = Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]

_SLICE = 1 << 16  # characters that the tokenizer gets through in a few hundredths of a second


class Prompts:
    def __init__(self, text: Text, vocabulary: int, context: int) -> None:
        self._text, self._vocabulary, self._context = text, vocabulary, context

    def plain(self, prompt: str | Ids) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_huge(prompt)
            prompt = self._text.require_tokenizer().encode(prompt) if prompt else []
        ids = _as_list(prompt)
        if not ids:
            raise SkerryError("The prompt is empty. Give it at least one token.")
        if len(ids) > self._context:
            raise self._too_long(str(len(ids)))
        return self.valid_ids(ids)

    def chat(self, messages: Messages, tools: Messages | None) -> list[int]:
        for message in messages if isinstance(messages, Sequence) else ():
            if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
                self._refuse_huge(content)
        return self.plain(self._text.encode_chat(messages, tools))

    def valid_ids(self, given: Ids) -> list[int]:
        ids, last = _as_list(given), self._vocabulary - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return ids
        return [whole_number("A token id", token, 0, last) for token in ids]

    def _refuse_huge(self, text: str) -> None:
        """Tokenizing takes hundreds of bytes a character and cannot be interrupted, so count a long text in slices."""
        tokens = 0
        for end in range(_SLICE, len(text), _SLICE):
            tokens += len(self._text.require_tokenizer().encode(text[end - _SLICE : end]))
            if tokens > 2 * self._context and len(text) - end > _SLICE:
                raise self._too_long(f"about {tokens * len(text) // end}")

    def _too_long(self, tokens: str) -> SkerryError:
        return SkerryError(
            f"The prompt has {tokens} tokens, and the context holds {self._context}. "
            "Shorten it, or raise --context if the model allows."
        )


def _as_list(ids: object) -> list[Any]:
    if isinstance(ids, np.ndarray) and ids.ndim:
        return list(ids.tolist())
    if isinstance(ids, Sequence) and not isinstance(ids, str | bytes | bytearray):
        return list(ids)
    raise SkerryError(f"Expected a list of token ids, not {type(ids).__name__}.")
