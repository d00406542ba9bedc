"""A model's chat templates."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from skerry.errors import SkerryError
from skerry.text.messages import Shield, check_roles, dialects, plain_data, prepare_messages, prepare_tools

if TYPE_CHECKING:
    from skerry.text.sandbox import SandboxedTemplate


class ChatTemplate:
    """`sources` holds Jinja by name: "default", and for some models "tool_use". Each is compiled on first use."""

    def __init__(self, sources: Mapping[str, str], named_tokens: Mapping[str, str]) -> None:
        self.sources = sources
        self._named_tokens = named_tokens
        self._compiled: dict[str, SandboxedTemplate] = {}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        add_generation_prompt: bool = True,
        shield: Shield = str,
    ) -> str:
        """The prompt as text. Every string that the caller gave goes through `shield` first."""
        from skerry.text.sandbox import SandboxedTemplate, TemplateFailure  # raw prompts need not import jinja2

        if not isinstance(variables, Mapping | None):
            raise SkerryError('Template variables must be a mapping, such as {"enable_thinking": False}.')
        try:
            conversation = prepare_messages(messages, shield)
            context = {
                **self._named_tokens,
                "documents": None,
                **plain_data(variables or {}, shield),
                "tools": prepare_tools(tools, shield),
                "add_generation_prompt": add_generation_prompt,
            }
        except RecursionError:
            raise SkerryError("The messages or tools are nested too deeply.") from None
        name = "tool_use" if tools is not None and "tool_use" in self.sources else "default"
        if name not in self.sources:
            raise SkerryError(f"This model has no default chat template, only {', '.join(self.sources)}. Use --raw.")
        if name not in self._compiled:
            self._compiled[name] = SandboxedTemplate(self.sources[name])
        check_roles(conversation, self.sources[name])
        failures = []
        for dialect in dialects(conversation):
            try:
                prompt = self._compiled[name].render({**context, "messages": dialect})
            except TemplateFailure as failure:
                failures.append(failure)
                continue
            with suppress(TemplateFailure):  # a template that fails without tools does read them
                if tools and prompt == self._compiled[name].render({**context, "messages": dialect, "tools": None}):
                    raise SkerryError(
                        "This model's chat template ignores tools, so the model would never see them. "
                        "Leave them out, describe them in a message, or use a model that is made for tools."
                    )
            return prompt
        raise failures[0]
