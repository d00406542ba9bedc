# ruff: noqa: RUF001
"""How each family spells its tool calls and reasoning. The parser, the grammar and the history all read this."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from string import Template
from typing import Any, Literal, NamedTuple

ARGUMENTS_KEYS, IGNORED_KEYS = ("arguments", "parameters"), ("id", "type")  # that an `$object` may have beside its name


class Tags(NamedTuple):
    """The text round one argument: `opening`, its key, one of the middle two, its value, `closing`."""

    opening: str
    before_string: str
    before_json: str
    closing: str


@dataclass(frozen=True)
class CallFormat:
    """A turn's calls are `opening`, each `call` with `separator` between, then `closing`.

    `$object` stands for a JSON object with the name and the arguments. `$arguments` is a JSON object too, unless
    there is a `parameter` to spell each one, in which `$string` is true or false by the value's type. White space is
    as the model is taught it; the parser takes any.
    """

    name: str
    signature: tuple[str, ...]  # a chat template that holds all of these uses the format
    trigger: str  # how the first call starts
    call: str
    other_trigger: str = ""  # that is also read, and never written
    opening: str = ""
    separator: str = ""
    closing: str = ""
    parameter: str = ""
    arguments_key: str = "arguments"
    ids: Literal["any", "nine characters", "numbered"] = "any"  # what the template needs in a history
    parallel: bool = True  # whether a turn can hold several calls
    bare: bool = False  # whether a call that starts the turn may leave the trigger out
    channels: bool = False  # whether a turn is a series of Harmony messages

    @property
    def triggers(self) -> list[str]:
        return [self.trigger, self.other_trigger] if self.other_trigger else [self.trigger]

    @property
    def spelled_call(self) -> str:
        return self.call.replace("$object", f'{{"name": "$name", "{self.arguments_key}": $arguments}}')

    @property
    def tags(self) -> Tags | None:
        if not self.parameter:
            return None
        opening, middle, closing = re.split(r"\$key|\$value", self.parameter)
        return Tags(opening, middle.replace("$string", "true"), middle.replace("$string", "false"), closing)

    def write(self, calls: Sequence[tuple[str, Any]]) -> str:
        """Calls, each a name and its arguments, as the model would write them."""
        spelled = (
            Template(self.spelled_call).substitute(name=name, arguments=self._write_arguments(arguments), id=index)
            for index, (name, arguments) in enumerate(calls)
        )
        return self.opening + self.separator.join(spelled) + self.closing

    def _write_arguments(self, arguments: Any) -> str:
        if (tags := self.tags) and isinstance(arguments, Mapping):
            return "".join(
                f"{tags.opening}{key}{tags.before_string if isinstance(value, str) else tags.before_json}"
                f"{bare_value(value)}{tags.closing}"
                for key, value in arguments.items()
            )
        return bare_value(arguments)


@dataclass(frozen=True)
class ReasoningFormat:
    signature: str
    opening: str
    closing: str
    answer: tuple[str, str] = ("", "")  # what the model puts round the answer that follows


def bare_value(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def parts(pattern: str) -> list[str]:
    """Literal text and `$slots` in turn, with a literal, maybe empty, at each end."""
    return re.split(r"(\$[a-z]+)", pattern)


_DEEPSEEK_OPENING, _DEEPSEEK_CLOSING = "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>"

# The first that matches is taken, so a format comes before any whose signature its templates also hold.
CALL_FORMATS = (
    CallFormat(
        "Harmony",
        ("<|channel|>", "<|message|>"),
        "<|channel|>commentary to=functions.",
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        parallel=False,
        channels=True,
    ),
    CallFormat(
        "Kimi",
        ("<|tool_calls_section_begin|>",),
        "<|tool_calls_section_begin|>",
        "<|tool_call_begin|>functions.$name:$id<|tool_call_argument_begin|>$arguments<|tool_call_end|>",
        opening="<|tool_calls_section_begin|>",
        closing="<|tool_calls_section_end|>",
        ids="numbered",
    ),
    CallFormat(
        "DeepSeek V3",
        (_DEEPSEEK_OPENING, "```json"),
        _DEEPSEEK_OPENING,
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>$name\n```json\n$arguments\n```<｜tool▁call▁end｜>",
        opening=_DEEPSEEK_OPENING,
        separator="\n",
        closing=_DEEPSEEK_CLOSING,
    ),
    CallFormat(
        "DeepSeek V3.1",
        (_DEEPSEEK_OPENING,),
        _DEEPSEEK_OPENING,
        "<｜tool▁call▁begin｜>$name<｜tool▁sep｜>$arguments<｜tool▁call▁end｜>",
        opening=_DEEPSEEK_OPENING,
        closing=_DEEPSEEK_CLOSING,
    ),
    *(
        CallFormat(
            name,
            ("｜DSML｜", f"{section}>"),
            f"<｜DSML｜{section}>",
            '<｜DSML｜invoke name="$name">\n$arguments</｜DSML｜invoke>\n',
            opening=f"<｜DSML｜{section}>\n",
            closing=f"</｜DSML｜{section}>",
            parameter='<｜DSML｜parameter name="$key" string="$string">$value</｜DSML｜parameter>\n',
        )
        for name, section in (("DeepSeek V3.2", "function_calls"), ("DeepSeek V4", "tool_calls"))
    ),
    CallFormat(
        "MiniMax-M2",
        ("<minimax:tool_call>", "<parameter name="),
        "<minimax:tool_call>",
        '<invoke name="$name">\n$arguments</invoke>\n',
        opening="<minimax:tool_call>\n",
        closing="</minimax:tool_call>",
        parameter='<parameter name="$key">$value</parameter>\n',
    ),
    CallFormat(
        "GLM-4.7",
        ("<tool_call>", "</arg_key><arg_value>"),
        "<tool_call>",
        "<tool_call>$name$arguments</tool_call>",
        parameter="<arg_key>$key</arg_key><arg_value>$value</arg_value>",
    ),
    CallFormat(
        "GLM-4.5",
        ("<tool_call>", "<arg_key>"),
        "<tool_call>",
        "<tool_call>$name\n$arguments</tool_call>",
        separator="\n",
        parameter="<arg_key>$key</arg_key>\n<arg_value>$value</arg_value>\n",
    ),
    CallFormat(
        "Qwen XML",
        ("<tool_call>", "<function=", "<parameter="),
        "<tool_call>",
        "<tool_call>\n<function=$name>\n$arguments</function>\n</tool_call>",
        separator="\n",
        parameter="<parameter=$key>\n$value\n</parameter>\n",
    ),
    *(
        CallFormat(
            name,
            ("<|tool_call|>", role),
            trigger,
            "$object",
            other_trigger=other,
            opening=f"{trigger}[",
            separator=", ",
            closing="]",
            bare=True,
        )
        for name, role, trigger, other in (
            # It does not write the marker that its template asks for. After a history with that one, it writes none.
            ("Granite 3.1", "<|start_of_role|>tools<|end_of_role|>", "<tool_call>", "<|tool_call|>"),
            ("Granite 3", "<|start_of_role|>", "<|tool_call|>", "<tool_call>"),
        )
    ),
    CallFormat(
        "Apriel",
        ("<tool_calls>[",),
        "<tool_calls>",
        "$object",
        opening="<tool_calls>[",
        separator=", ",
        closing="]</tool_calls>",
    ),
    CallFormat("GigaChat 3.1", ("<|function_call|>",), "<|function_call|>", "<|function_call|>$object", parallel=False),
    CallFormat("Hermes", ("<tool_call>",), "<tool_call>", "<tool_call>\n$object\n</tool_call>", separator="\n"),
    CallFormat(
        "Mistral with ids",
        ("[TOOL_CALLS]", "[CALL_ID]"),
        "[TOOL_CALLS]",
        "[TOOL_CALLS]$name[CALL_ID]$id[ARGS]$arguments",
        ids="nine characters",
    ),
    CallFormat(
        "Mistral",
        ("[TOOL_CALLS]", "[ARGS]"),
        "[TOOL_CALLS]",
        "[TOOL_CALLS]$name[ARGS]$arguments",
        ids="nine characters",
    ),
    CallFormat(
        "Mistral list",
        ("[TOOL_CALLS]",),
        "[TOOL_CALLS]",
        "$object",
        opening="[TOOL_CALLS][",
        separator=", ",
        closing="]",
        ids="nine characters",
    ),
    CallFormat(
        "Functionary 3.1", ("<|start_header_id|>", "<function="), "<function=", "<function=$name>$arguments</function>"
    ),
    CallFormat(
        "Llama 3",
        ("<|start_header_id|>", "ipython", '"parameters": '),
        "<|python_tag|>",
        "$object",
        opening="<|python_tag|>",
        arguments_key="parameters",
        parallel=False,
        bare=True,
    ),
)

REASONING_FORMATS = (
    ReasoningFormat("<|channel|>", "<|channel|>analysis<|message|>", "<|end|>"),
    ReasoningFormat("<response></response>", "<think>", "</think>", ("<response>", "</response>")),
    ReasoningFormat("think>", "<think>", "</think>"),
    ReasoningFormat("[/THINK]", "[THINK]", "[/THINK]"),
)

HARMONY_NEXT, HARMONY_FINAL = "<|start|>assistant", "<|channel|>final<|message|>"


def call_format(template: str) -> CallFormat | None:
    return next((known for known in CALL_FORMATS if all(mark in template for mark in known.signature)), None)


def reasoning_format(template: str) -> ReasoningFormat | None:
    return next((known for known in REASONING_FORMATS if known.signature in template), None)


def is_marker(spelling: str) -> bool:
    """Whether some format writes this control token inside a turn."""
    texts = [HARMONY_NEXT]
    texts += [known.opening + known.call + known.parameter + known.closing for known in CALL_FORMATS]
    texts += [known.opening + known.closing for known in REASONING_FORMATS]
    return any(spelling in text for text in texts)
