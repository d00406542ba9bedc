"""For each format, a small template that writes calls as the family's own does."""

import json
from functools import cache

from skerry.text import ChatTemplate
from skerry.text.chat.deltas import join_calls
from skerry.text.chat.history import render_history
from skerry.text.chat.parser import TurnParser
from skerry.text.chat.turn import check_tools, plan_turn

OBJECT = '{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}'
JSON = "{{ f.arguments | tojson }}"
VALUE = "{{ v if v is string else v | tojson }}"


def each(parameter):
    return "{% for k, v in f.arguments.items() %}" + parameter + "{% endfor %}"


def template(call, before="", between="", after="", note=""):
    text = (
        "{# " + note + " #}{% if tools %}{{ tools | map(attribute='function.name') | join(' ') }}{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}: "
        "{% if m.reasoning_content %}<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}{{ m.content }}"
        "{% for c in m.tool_calls %}{% set f = c.function %}"
        "{% if loop.first %}" + before + "{% else %}" + between + "{% endif %}" + call + "{% endfor %}"
        "{% if m.tool_calls %}" + after + "{% endif %}<|stop|>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant: {{ opening }}{% endif %}"
    )
    return text.replace("\n", "{{ '\\n' }}")  # Jinja would trim those that follow a tag


SECTION = {"before": "<｜tool▁calls▁begin｜>", "after": "<｜tool▁calls▁end｜>"}
DSML_END = "</｜DSML｜parameter>\n"
TEMPLATES = {
    "Hermes": template(f"<tool_call>\n{OBJECT}\n</tool_call>", between="\n"),
    "Qwen XML": template(
        "<tool_call>\n<function={{ f.name }}>\n"
        + each("<parameter={{ k }}>\n" + VALUE + "\n</parameter>\n")
        + "</function>\n</tool_call>",
        between="\n",
    ),
    "GLM-4.5": template(
        "<tool_call>{{ f.name }}\n"
        + each("<arg_key>{{ k }}</arg_key>\n<arg_value>" + VALUE + "</arg_value>\n")
        + "</tool_call>",
        between="\n",
    ),
    "GLM-4.7": template(
        "<tool_call>{{ f.name }}"
        + each("<arg_key>{{ k }}</arg_key><arg_value>" + VALUE + "</arg_value>")
        + "</tool_call>"
    ),
    "MiniMax-M2": template(
        '<invoke name="{{ f.name }}">\n'
        + each('<parameter name="{{ k }}">' + VALUE + "</parameter>\n")
        + "</invoke>\n",
        "<minimax:tool_call>\n",
        after="</minimax:tool_call>",
    ),
    **{
        name: template(
            '<｜DSML｜invoke name="{{ f.name }}">\n'
            + each('<｜DSML｜parameter name="{{ k }}" string="{{ v is string | tojson }}">' + VALUE + DSML_END)
            + "</｜DSML｜invoke>\n",
            f"<｜DSML｜{section}>\n",
            after=f"</｜DSML｜{section}>",
        )
        for name, section in (("DeepSeek V3.2", "function_calls"), ("DeepSeek V4", "tool_calls"))
    },
    "Apriel": template(OBJECT, "<tool_calls>[", ", ", "]</tool_calls>"),
    "GigaChat 3.1": template("<|function_call|>" + OBJECT),
    "Functionary 3.1": template("<function={{ f.name }}>" + JSON + "</function>", note="<|start_header_id|>"),
    "Granite 3.1": template(
        OBJECT, "<tool_call>[", ", ", "]", note="<|start_of_role|>tools<|end_of_role|><|tool_call|>"
    ),
    "Granite 3": template(OBJECT, "<|tool_call|>[", ", ", "]", note="<|start_of_role|>"),
    "DeepSeek V3": template(
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{{ f.name }}\n```json\n" + JSON + "\n```<｜tool▁call▁end｜>",
        between="\n",
        **SECTION,
    ),
    "DeepSeek V3.1": template(
        "<｜tool▁call▁begin｜>{{ f.name }}<｜tool▁sep｜>" + JSON + "<｜tool▁call▁end｜>", **SECTION
    ),
    "Kimi": template(
        "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>" + JSON + "<|tool_call_end|>",
        "<|tool_calls_section_begin|>",
        after="<|tool_calls_section_end|>",
    ),
    "Mistral list": template(OBJECT[:-1] + ', "id": "{{ c.id }}"}', "[TOOL_CALLS][", ", ", "]"),
    "Mistral": template("[TOOL_CALLS]{{ f.name }}[ARGS]" + JSON),
    "Mistral with ids": template("[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]" + JSON),
    "Llama 3": template(OBJECT.replace('"arguments"', '"parameters"'), note="<|start_header_id|> ipython"),
    "Harmony": (
        "{{ tools and 'tools' }}{% for m in messages %}{% if m.thinking %}"
        "<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
        "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}<|start|>assistant<|channel|>commentary "
        "to=functions.{{ f.name }} <|constrain|>json<|message|>" + JSON + "<|stop|>{% else %}"
        "<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% endif %}{% endfor %}<|start|>assistant"
    ),
}
SINGLE = ("Harmony", "Llama 3", "GigaChat 3.1")

TYPES = {"code": "string", "count": "integer", "exact": "boolean", "filter": "object", "note": "string"}
PROPERTIES = {key: {"type": name, "description": key} for key, name in TYPES.items()}
TOOLS = [
    {"type": "function", "function": {"name": "find", "parameters": {"type": "object", "properties": PROPERTIES}}},
    {"type": "function", "function": {"name": "find_all"}},
]
MARKERS = "</tool_call> </parameter> </arg_value> </think> <|end|> <|tool_call_end|> [TOOL_CALLS] ```"
ARGUMENTS = {
    "code": "007",
    "count": 7,
    "exact": False,
    "filter": {"tags": ["é", None, -1.5e-9], "deep": {"end": "</parameter></function></arg_value></tool_call>"}},
    "note": f'  a "b" \\ 東京\n\n{MARKERS} <b>\n',
}
CALLS = [("find", ARGUMENTS), ("find_all", {})]
ASK = [{"role": "user", "content": "Look it up"}]


def exchange(calls, **fields):
    """A turn with calls, as a client sends it back, and their results."""
    made = [
        {"id": f"call_{at}", "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for at, (name, arguments) in enumerate(calls)
    ]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Result{at}"} for at, call in enumerate(made)]
    return [{"role": "assistant", "content": None, "tool_calls": made, **fields}, *results]


@cache
def written(name):
    """A turn with reasoning and calls, as the template spells it."""
    template = ChatTemplate({"default": TEMPLATES[name]}, {})
    turn = exchange(CALLS[:1] if name in SINGLE else CALLS, reasoning_content="Let me see.")
    prompt, whole = (render_history(template, messages, TOOLS) for messages in (ASK, [*ASK, *turn]))
    return whole.removeprefix(prompt).split("<|stop|>")[0]


def turn_of(source, prompt="", tools=TOOLS, **request):
    return plan_turn(source, prompt, check_tools(tools), **request)


def parse(turn, *chunks):
    """Reasoning, text, calls with their arguments as JSON text, and whether one is incomplete."""
    parser = TurnParser(turn)
    deltas = [*map(parser.feed, chunks), parser.finish("")]
    calls = join_calls(call for delta in deltas for call in delta.tool_calls)
    assert len({call.id for call in calls}) == len(calls)
    reasoning, text = "".join(delta.reasoning for delta in deltas), "".join(delta.text for delta in deltas)
    return reasoning, text, [(call.name, call.arguments) for call in calls], parser.broken


def loaded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
