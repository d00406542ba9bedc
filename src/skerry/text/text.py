"""All that a checkpoint says about text."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from skerry.errors import SkerryError
from skerry.text.chat.history import render_history
from skerry.text.template import MAX_SOURCE_CHARACTERS, ChatTemplate
from skerry.text.tokenizer import Tokenizer
from skerry.user_files import read_text, user_path

# Many checkpoints declare only the end of a document, and leave the end of a turn to be known by its spelling.
END_SPELLINGS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<|endoftext|>", "<|end_of_text|>", "<｜end▁of▁sentence｜>"),  # noqa: RUF001
        *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
        *("<EOT>", "_<EOT>", "[EOT]", "[e~[", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
    }
)


@dataclass(frozen=True)
class Text:
    tokenizer: Tokenizer | None
    template: ChatTemplate | None
    end_tokens: frozenset[int]
    sampling_defaults: Mapping[str, float]  # any of temperature, top_p, top_k, min_p and repetition_penalty
    tokenizer_fault: str | None = None  # why the checkpoint's tokenizer cannot be used; the model still works on ids

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise SkerryError(
                self.tokenizer_fault
                or "This model has no tokenizer, so it works on token ids only. To use text, add its tokenizer.json."
            )
        return self.tokenizer

    def require_template(self) -> ChatTemplate:
        if self.template is None:
            raise SkerryError(
                "This model has no chat template. Use --raw (in Python, generate) to give it the prompt as it is."
            )
        return self.template

    def with_template(self, path: str | os.PathLike[str] | None) -> "Text":
        """With the Jinja in a file as its chat template, if there is a path."""
        if path is None:
            return self
        source = read_text(user_path("chat_template", path), "the chat template", MAX_SOURCE_CHARACTERS)
        named = self.tokenizer.named_tokens if self.tokenizer else {}
        template = ChatTemplate({"default": source}, named)
        template.compiled(source)
        return replace(self, template=template)

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """A conversation's prompt, for `encode_shielded`. Only the template can write a control token, BOS included."""
        shield = self.require_tokenizer().shield
        return render_history(self.require_template(), messages, tools, variables, shield)


def conventional_end_tokens(tokenizer: Tokenizer | None) -> set[int]:
    """The control tokens whose spelling marks the end of a turn."""
    if tokenizer is None:
        return set()
    spellings = tokenizer.control_tokens.keys() & END_SPELLINGS
    if {"<|return|>", "<|call|>"} <= spellings or {"<|flush|>", "<|calls|>"} <= spellings:
        spellings.discard("<|end|>")  # in these formats it closes one message of several in a turn
    return {tokenizer.control_tokens[spelling] for spelling in spellings}
