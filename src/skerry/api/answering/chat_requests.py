"""From a chat request to what generating needs: the prompt's ids, a constraint, and a parser for the answer."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from skerry.api.answering.options import ChatOptions
from skerry.api.answering.prompts import Messages, Prompts
from skerry.engine import Constraint
from skerry.engine.arguments import check_flag
from skerry.errors import SkerryError
from skerry.text import Text
from skerry.text.chat.parser import TurnParser
from skerry.text.chat.turn import ToolChoice, Turn, check_tools, narrowed, plan_turn

if TYPE_CHECKING:
    from skerry.text.chat.guidance import Guide

_ENDING = 64  # tokens at the end of a prompt, which is enough to see a reasoning block opened or closed
_SLICE = 1 << 20  # characters; tokenizing takes hundreds of bytes for each


class OpenTurn(NamedTuple):
    ids: list[int]
    answers: list[tuple[Constraint | None, TurnParser]]


class Chats:
    def __init__(self, text: Text, prompts: Prompts, vocabulary: int) -> None:
        self._text, self._prompts, self._vocabulary = text, prompts, vocabulary
        self._guide: Guide | None = None
        self._making_guide = threading.Lock()

    def open(self, messages: Messages, tools: Messages | None, options: ChatOptions, answers: int) -> OpenTurn:
        parallel = options.get("parallel_tool_calls")
        parallel = parallel is None or check_flag("parallel_tool_calls", parallel)
        with _deep_nesting_refused():
            checked, tool_choice = narrowed(check_tools(tools), options.get("tool_choice"))
            ids = self._prompts.chat(messages, _shown(checked, tool_choice), options.get("chat_template_kwargs"))
            ending = self._text.require_tokenizer().decode(ids[-_ENDING:])
            source = self._text.require_template().source(checked)
            turn = plan_turn(source, ending, checked, tool_choice, options.get("response_format"), parallel)
            constraints = [self._constraint(turn) if turn.constrained else None for _ in range(answers)]
            return OpenTurn(ids, [(constraint, TurnParser(turn)) for constraint in constraints])

    def count(
        self,
        messages: Messages,
        tools: Messages | None,
        tool_choice: ToolChoice | None,
        variables: Mapping[str, Any] | None,
    ) -> int:
        with _deep_nesting_refused():
            prompt = self._text.render_chat(messages, _shown(*narrowed(check_tools(tools), tool_choice)), variables)
        encode = self._text.require_tokenizer().encode_shielded
        return sum(len(encode(prompt[start : start + _SLICE])) for start in range(0, len(prompt), _SLICE))

    def _constraint(self, turn: Turn) -> Constraint:
        from skerry.text.chat.grammar import turn_grammar
        from skerry.text.chat.guidance import Guide

        grammar = turn_grammar(turn)
        with self._making_guide:
            if self._guide is None:
                self._guide = Guide(self._text.require_tokenizer(), self._vocabulary, self._text.end_tokens)
        return self._guide.constraint(grammar)


@contextmanager
def _deep_nesting_refused() -> Iterator[None]:
    try:
        yield
    except RecursionError:
        raise SkerryError("A schema is nested too deeply. Simplify it.") from None


def _shown(tools: Messages | None, tool_choice: ToolChoice | None) -> Messages | None:
    """A model that sees tools which it may not call misspells its way to a call."""
    return None if tool_choice == "none" else tools
