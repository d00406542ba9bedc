"""From what a user gives as a prompt to ids that the engine can trust."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from skerry.engine.arguments import whole_number
from skerry.errors import SkerryError
from skerry.text import Text

Ids = Sequence[int] | np.ndarray
Messages = Sequence[Mapping[str, Any]]

_USE_CHAT = "A prompt is a string or a list of token ids. For a list of messages, use chat or stream_chat."
_SLICE = 1 << 16  # characters that the tokenizer gets through in a few hundredths of a second


class TooLong(SkerryError):
    """A prompt that does not fit in the context."""


class Prompts:
    def __init__(self, text: Text, vocabulary: int, context: int) -> None:
        self._text, self._vocabulary, self._context = text, vocabulary, context

    def plain(self, prompt: str | Ids) -> list[int]:
        if isinstance(prompt, str):
            self._refuse_huge(prompt)
            prompt = self._text.require_tokenizer().encode(prompt) if prompt else []
        if isinstance(prompt, Mapping):
            raise SkerryError(_USE_CHAT)
        ids = _as_list(prompt)
        if ids and isinstance(ids[0], Mapping):
            raise SkerryError(_USE_CHAT)
        if ids and isinstance(ids[0], str | list | tuple):
            raise SkerryError("A prompt is one string or one list of token ids. For several, use generate_batch.")
        if not ids:
            raise SkerryError("The prompt is empty. Give it at least one token.")
        if len(ids) > self._context:
            raise self._too_long(str(len(ids)))
        return self.valid_ids(ids)

    def chat(self, messages: Messages, tools: Messages | None, variables: Mapping[str, Any] | None = None) -> list[int]:
        for message in messages if isinstance(messages, Sequence) else ():
            if isinstance(message, Mapping) and isinstance(content := message.get("content"), str):
                self._refuse_huge(content)
        prompt, remedy = self._text.render_chat(messages, tools, variables), "Leave out earlier messages"
        self._refuse_huge(prompt, remedy)
        ids = self._text.require_tokenizer().encode_shielded(prompt)
        if len(ids) > self._context and len(messages) > 2:
            raise self._too_long(str(len(ids)), remedy)
        return self.plain(ids)

    def batch(self, prompts: Iterable[str | Ids]) -> list[list[int]]:
        encoded = []
        for index, prompt in enumerate(prompts):
            try:
                encoded.append(self.plain(prompt))
            except SkerryError as error:
                raise type(error)(f"prompts[{index}]: {error}") from None
        return encoded

    def valid_ids(self, given: Ids) -> list[int]:
        ids, last = _as_list(given), self._vocabulary - 1
        if set(map(type, ids)) == {int} and min(ids) >= 0 and max(ids) <= last:
            return ids
        return [whole_number("A token id", token, 0, last) for token in ids]

    def _refuse_huge(self, text: str, remedy: str = "Shorten it") -> None:
        """Tokenizing takes hundreds of bytes a character and cannot be interrupted, so count a long text in slices."""
        if len(text) <= 4 * self._context:  # a text that fits can be this long, and would be tokenized twice
            return
        tokens = 0
        for end in range(_SLICE, len(text), _SLICE):
            tokens += len(self._text.require_tokenizer().encode_shielded(text[end - _SLICE : end]))
            if tokens > 2 * self._context and len(text) - end > _SLICE:
                raise self._too_long(f"about {tokens * len(text) // end}", remedy)

    def _too_long(self, tokens: str, remedy: str = "Shorten it") -> TooLong:
        return TooLong(
            f"The prompt has {tokens} tokens, and the context holds {self._context}. "
            f"{remedy}, or if the model allows a longer context, raise --context or --memory."
        )


def _as_list(ids: object) -> list[Any]:
    if isinstance(ids, np.ndarray) and ids.ndim:
        return list(ids.tolist())
    if isinstance(ids, Sequence) and not isinstance(ids, str | bytes | bytearray):
        return list(ids)
    raise SkerryError(f"Expected a list of token ids, not {type(ids).__name__}.")
