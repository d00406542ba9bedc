import json
import re

import pytest

from skerry.errors import SkerryError
from skerry.text import ChatTemplate
from skerry.text.chat.formats import call_format
from skerry.text.chat.history import render_history
from skerry.text.chat.turn import check_tools
from tests.chat.samples import ASK, CALLS, SINGLE, TEMPLATES, TOOLS, exchange, loaded, parse, turn_of
from tests.text.support import real_templates

# Each real template's format, and the tokens round an assistant's turn.
CHATML = ("<|im_start|>assistant\n", "<|im_end|>")
KIMI = ("Kimi", "assistant<|im_middle|>", "<|im_end|>")
GRANITE = ("assistant<|end_of_role|>", "<|end_of_text|>")
DEEPSEEK = ("<\uff5cAssistant\uff5c>", "<\uff5cend▁of▁sentence\uff5c>")
LLAMA = ("Llama 3", "assistant<|end_header_id|>\n\n", "<|eot_id|>")
REAL = {
    "Qwen-Qwen2.5-7B-Instruct": ("Hermes", *CHATML),
    "Qwen-Qwen3-0.6B": ("Hermes", *CHATML),
    "Qwen-QwQ-32B": ("Hermes", *CHATML),
    "Qwen3-Coder": ("Qwen XML", *CHATML),
    "Qwen3.5-4B": ("Qwen XML", *CHATML),
    "ibm-granite-granite-3.3-2B-Instruct": ("Granite 3", *GRANITE),
    "ibm-granite-granite-4.0": ("Hermes", *GRANITE),
    "ibm-granite-granite-4.1": ("Hermes", *GRANITE),
    "GLM-4.6": ("GLM-4.5", "<|assistant|>", "<|observation|>"),
    "GLM-4.7-Flash": ("GLM-4.7", "<|assistant|>", "<|observation|>"),
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("DeepSeek V3", *DEEPSEEK),
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("DeepSeek V3", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.1": ("DeepSeek V3.1", *DEEPSEEK),
    "deepseek-ai-DeepSeek-V3.2": ("DeepSeek V3.2", DEEPSEEK[0] + "</think>", DEEPSEEK[1]),
    "deepseek-ai-DeepSeek-V4": ("DeepSeek V4", DEEPSEEK[0] + "</think>", DEEPSEEK[1]),
    "Apriel-1.6-15b-Thinker-fixed": ("Apriel", "<|begin_assistant|>", "<|end|>"),
    "unsloth-Apriel-1.5": ("Apriel", "<|assistant|>", "<|end|>"),
    "GigaChat3.1-10B-A1.8B": ("GigaChat 3.1", "assistant<|role_sep|>", "<|message_sep|>"),
    "meetkai-functionary-medium-v3.1": ("Functionary 3.1", LLAMA[1], "<|eom_id|>"),
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use": ("Hermes", *CHATML),
    "moonshotai-Kimi-K2": KIMI,
    "Kimi-K2-Instruct": KIMI,
    "Kimi-K2-Thinking": KIMI,
    "openai-gpt-oss-120b": ("Harmony", "<|start|>assistant", "<|call|>"),
    "MiniMax-M2": ("MiniMax-M2", "]~b]ai\n", "[e~["),
    "meta-llama-Llama-3.1-8B-Instruct": LLAMA,
    "meta-llama-Llama-3.2-3B-Instruct": LLAMA,
    "meta-llama-Llama-3.3-70B-Instruct": LLAMA,
    "mistralai-Mistral-Nemo-Instruct-2407": ("Mistral list", "[/INST]", "</s>"),
    "Mistral-Small-3.2-24B-Instruct-2506": ("Mistral with ids", "[/INST]", "</s>"),
    "mistralai-Ministral-3-14B-Reasoning-2512": ("Mistral", "[/INST]", "</s>"),
    "unsloth-mistral-Devstral-Small-2507": ("Mistral", "[/INST]", "</s>"),
}
RULES = [
    {"role": "system", "content": "Rule0"},
    {"role": "developer", "content": "Rule1"},
    *ASK,
    {"role": "assistant", "content": "No."},
    {"role": "system", "content": "Rule2"},
    {"role": "user", "content": "Please"},
]


def renderer(source):
    template = ChatTemplate({"default": source}, {"bos_token": "<s>", "eos_token": "</s>"})
    return lambda messages, tools=None: render_history(template, messages, check_tools(tools))


@pytest.mark.parametrize("name", REAL)
def test_real_templates(llama_cpp, name):
    source = real_templates(llama_cpp)[name]
    (form, start, end), render = REAL[name], renderer(source)
    assert call_format(source).name == form
    arguments = CALLS[0][1] | {"note": 'a "b"\n</tool_call> 東京'}
    made = [("find", arguments), CALLS[1]]
    prompt = render([*ASK, *exchange(made, reasoning_content="Let me see.")], TOOLS)
    assert "find_all" in render(ASK, TOOLS)
    assert prompt.index("Result0") < prompt.index("Result1")

    spelled = prompt.split("Look it up")[1].split(start, 1)[1].split(end)[0]
    reasoning, text, calls, _ = parse(turn_of(source), *spelled)
    assert (reasoning, text) == ("Let me see." if "Let me see." in prompt else "", "")
    assert loaded(calls) == (made[:1] if form in SINGLE else made)

    prompt = render([*RULES, *exchange(made, content="Looking.", reasoning_content="Hm.")], TOOLS)
    assert [prompt.count(f"Rule{at}") for at in range(3)] == [1, 1, 1]

    turn, result = exchange(made[:1])
    turn["tool_calls"][0]["function"]["arguments"] = '{"note": "Unfinish'
    assert "Unfinish" in render([*ASK, turn, result], TOOLS)


@pytest.mark.parametrize(
    ("shown", "expected"),
    [
        ("true", "system:Rule0|system:Rule1|user:Look it up|assistant:No.|system:Rule2|user:Please|"),
        ("m.role != 'x-developer'", "system:Rule0|developer:Rule1|user:Look it up|assistant:No.|system:Rule2|"),
        ("m.role != 'system' or loop.first", "system:Rule0\n\nRule1\n\nRule2|user:Look it up|assistant:No.|user:"),
        ("m.role != 'system' or raise_exception('No')", "user:Rule0\n\nRule1\n\nRule2\n\nLook it up|assistant:No.|"),
    ],
)
def test_no_instruction_is_dropped(shown, expected):
    source = "{% for m in messages %}{% if " + shown + " %}{{ m.role }}:{{ m.content }}|{% endif %}{% endfor %}"
    assert renderer(source)(RULES).startswith(expected)


@pytest.mark.parametrize(
    ("mark", "pattern"),
    [("", r"call_\d"), ("[TOOL_CALLS]", "[a-z0-9]{9}"), ("<|tool_calls_section_begin|>", r"functions\.\w+:\d")],
)
def test_results_follow_their_calls_with_ids_that_the_template_takes(mark, pattern):
    turn, *results = exchange(CALLS)
    prompt = renderer("{# " + mark + " #}{{ messages | tojson }}")([*ASK, turn, *reversed(results)])
    _, turn, *results = json.loads(prompt)
    ids = [call["id"] for call in turn["tool_calls"]]
    assert len(set(ids)) == 2 and all(re.fullmatch(pattern, own) for own in ids)
    assert [(result["tool_call_id"], result["name"], result["content"]) for result in results] == [
        (ids[0], "find", "Result0"),
        (ids[1], "find_all", "Result1"),
    ]


@pytest.mark.parametrize("same_ids", [False, True])
def test_a_template_for_one_call_a_turn_gets_several_turns(same_ids):
    messages = json.loads(json.dumps(exchange(CALLS)).replace("call_1", "call_0" if same_ids else "call_1"))
    prompt = renderer(TEMPLATES["Harmony"])([*ASK, *messages])
    assert re.findall(r"to=functions\.\w+|Result\d", prompt) == [
        *("to=functions.find", "Result0"),
        *("to=functions.find_all", "Result1"),
    ]


def test_granite_3_1_sees_its_earlier_calls_as_it_writes_them():
    """After the marker that its template asks for, the real model writes its next call with none."""
    source = (
        "{% if tools %}Respond with <|tool_call|><|start_of_role|>tools<|end_of_role|>{{ tools | tojson }}{% endif %}"
        "{% for m in messages %}{{ m.role }}:{{ m.content }}|{% endfor %}"
    )
    prompt = renderer(source)([*ASK, *exchange(CALLS[1:])], TOOLS)
    assert prompt.endswith('assistant:<tool_call>[{"name": "find_all", "arguments": {}}]|tool:Result0|')


def test_tools_and_calls_that_a_template_leaves_out_are_written_for_it():
    render = renderer("{# <|tool_call|> <|start_of_role|> #}{% for m in messages %}{{ m.content }}|{% endfor %}")
    system, _, turn, _ = (
        render([*ASK, *exchange([("find", {"count": 1})])], TOOLS).replace("<|tool_call|>", "@").split("|")[:4]
    )
    assert '"find_all"' in system and turn == '@[{"name": "find", "arguments": {"count": 1}}]'


def test_openais_refusals_and_older_function_calls_are_not_dropped():
    messages = [
        {"role": "assistant", "content": None, "refusal": "Refusal0"},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Refusal1"}]},
        {"role": "assistant", "content": None, "function_call": {"name": "find", "arguments": '{"code": "007"}'}},
        {"role": "function", "name": "find", "content": "Result0"},
    ]
    prompt = renderer(TEMPLATES["Hermes"])([*ASK, *messages])
    assert re.findall(r"Refusal\d|007|tool: Result0", prompt) == ["Refusal0", "Refusal1", "007", "tool: Result0"]


def test_half_a_surrogate_pair_in_an_earlier_call_does_not_end_the_chat():
    prompt = renderer(TEMPLATES["Qwen XML"])([*ASK, *exchange([("find", {"note": "a\ud83d"})])])
    assert b"a\\ud83d" in prompt.encode()


def test_a_template_may_queue_short_strings_in_a_list_of_its_own():
    assert renderer("{% set q = [] %}{% set _ = q.append('a') %}{{ q.pop(0) }}{{ q }}")(ASK) == "a[]"
    with pytest.raises(SkerryError, match="short string"):
        renderer("{% set q = [] %}{{ q.append(q) }}")(ASK)
