"""A model's chat templates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import date
from typing import TYPE_CHECKING, Any, NamedTuple

from skerry.errors import SkerryError
from skerry.text.messages import Message, Shield, check_roles, dialects, plain_data, prepare_messages, prepare_tools

if TYPE_CHECKING:
    from skerry.text.sandbox import SandboxedTemplate

MAX_SOURCE_CHARACTERS = 2**17


class TemplateFailure(SkerryError):
    """The template refused, or could not handle, the messages in the form given."""


class ToolsIgnored(SkerryError):
    """The template gives the same prompt without the tools."""


class Conversation(NamedTuple):
    """A template's inputs, checked, copied and shielded."""

    messages: list[Message]
    tools: list[Any] | None
    variables: dict[str, Any]


class ChatTemplate:
    """`sources` holds Jinja by name: "default", and for some models "tool_use". Each is compiled on first use."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, Any]) -> None:
        self.sources = sources
        self._named_tokens = named_tokens
        self._compiled: dict[str, SandboxedTemplate] = {}

    def dated(self, today: date) -> "ChatTemplate":
        """A copy that gives the same text on any day, though many templates print the date."""
        return ChatTemplate(self.sources, {**self._named_tokens, "strftime_now": today.strftime})

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        shield: Shield = str,
    ) -> str:
        """The prompt as text. Every string that the caller gave goes through `shield` first."""
        return self.fill(self.prepare(messages, tools, variables, shield), add_generation_prompt)

    def prepare(self, messages: Any, tools: Any, variables: Any, shield: Shield) -> Conversation:
        if not isinstance(variables, Mapping | None):
            raise SkerryError('Template variables must be a mapping, such as {"enable_thinking": False}.')
        if taken := sorted({"messages", "tools", "add_generation_prompt"} & set(variables or ())):
            raise SkerryError(f"Skerry sets the template variable {taken[0]} itself. Leave it out.")
        try:
            return Conversation(
                prepare_messages(messages, shield), prepare_tools(tools, shield), plain_data(variables or {}, shield)
            )
        except RecursionError:
            raise SkerryError("The messages or tools are nested too deeply.") from None

    def source(self, tools: object) -> str:
        """The Jinja for a conversation with these tools, or with None."""
        name = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise SkerryError(f"This model has no default chat template, only {', '.join(self.sources)}. Use --raw.")
        return self.sources[name]

    def compiled(self, source: str) -> "SandboxedTemplate":
        from skerry.text.sandbox import SandboxedTemplate  # raw prompts need not import jinja2

        if source not in self._compiled:
            self._compiled[source] = SandboxedTemplate(source)
        return self._compiled[source]

    def fill(self, given: Conversation, add_generation_prompt: bool = True, check_tools: bool = True) -> str:
        source = self.source(given.tools)
        template = self.compiled(source)
        check_roles(given.messages, source)
        context = {**self._named_tokens, "documents": None, **given.variables}
        context |= {"tools": given.tools, "add_generation_prompt": add_generation_prompt}
        failures = []
        for dialect in dialects(given.messages):
            try:
                prompt = template.render({**context, "messages": dialect})
            except TemplateFailure as failure:
                failures.append(failure)
                continue
            with suppress(TemplateFailure):  # a template that fails without tools does read them
                if (
                    given.tools
                    and check_tools
                    and prompt == template.render({**context, "messages": dialect, "tools": None})
                ):
                    raise ToolsIgnored(
                        "This model's chat template ignores tools, so the model would never see them. "
                        "Leave them out, describe them in a message, or use a model that is made for tools."
                    )
            return prompt
        raise failures[0]
