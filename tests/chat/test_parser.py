import json
import random
from itertools import pairwise

import pytest

from skerry.text.chat.formats import CALL_FORMATS, REASONING_FORMATS, call_format
from skerry.text.chat.parser import TurnParser
from skerry.text.chat.reader import Reader
from tests.chat.samples import CALLS, SINGLE, TEMPLATES, loaded, parse, turn_of, written

HERMES, HARMONY = turn_of(TEMPLATES["Hermes"]), turn_of(TEMPLATES["Harmony"])


def test_every_format_has_a_sample_and_is_recognised():
    assert {name: call_format(source).name for name, source in TEMPLATES.items()} == {
        form.name: form.name for form in CALL_FORMATS
    }


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_a_template_writes_parses_back(name):
    reasoning, text, calls, broken = parse(turn_of(TEMPLATES[name]), *written(name))
    assert (reasoning, text, broken) == ("Let me see.", "", False)
    assert loaded(calls) == (CALLS[:1] if name in SINGLE else CALLS)


def check_any_chunking(turn, whole):
    chooser = random.Random(whole)
    for _ in range(40):
        text = whole
        for _ in range(chooser.randrange(4)):
            at, source = chooser.randrange(len(text) + 1), chooser.randrange(len(whole))
            pasted = chooser.choice(["", " ", "\n", " " * 250, whole[source : source + chooser.randrange(30)]])
            text = text[:at] + pasted + text[at + chooser.choice([0, 1, 9, 999]) :]
        at = chooser.randrange(len(text) + 1)
        text = text[:at] + chooser.choice(["", "☃"]) + text[at:]
        cuts = sorted(chooser.choices(range(len(text) + 1), k=chooser.randrange(40)))
        expected = parse(turn, text)
        assert parse(turn, *text) == expected, text
        assert parse(turn, *(text[a:b] for a, b in pairwise([0, *cuts, len(text)]))) == expected, text
        assert str(expected).count("☃") == text.count("☃"), text  # nothing is lost or doubled
        if not expected[3]:
            assert all(isinstance(arguments, dict) for _, arguments in loaded(expected[2])), text


@pytest.mark.parametrize("name", TEMPLATES)
def test_any_chunking_of_any_damaged_turn_gives_one_result(name):
    check_any_chunking(turn_of(TEMPLATES[name]), written(name))


@pytest.mark.parametrize("opened", [False, True])
@pytest.mark.parametrize("form", [form for form in REASONING_FORMATS if form.signature != "<|channel|>"])
def test_any_chunking_of_any_reasoning_gives_one_result(form, opened):
    turn = turn_of(f"{form.signature} <tool_call>", form.opening * opened)
    whole = f"{form.opening * (not opened)}\nHm < [\n{form.closing}\n{form.answer[0]}Yes <tool{form.answer[1]}"
    assert parse(turn, *whole)[:2] == ("Hm < [", "Yes <tool")
    check_any_chunking(turn, whole)


LONG_TURNS = {
    "a long argument": lambda whole, count: whole.replace("東京", "word, " * count),
    "a long nested one": lambda whole, count: whole.replace("é", "word, " * count),
    "white space": lambda whole, count: whole.replace("see.", "see." + "      " * count),
    "calls that never end": lambda whole, count: (
        whole + whole[whole.index("see.") + 4 : whole.index("007")].replace("code", "else") * (count // 10)
    ),
}


@pytest.mark.parametrize("name", ["Hermes", "GLM-4.7", "DeepSeek V3.2", "Harmony"])
@pytest.mark.parametrize("kind", LONG_TURNS)
def test_the_text_is_read_in_linear_time(monkeypatch, name, kind):
    looked_at, between = [], Reader.between
    monkeypatch.setattr(Reader, "between", lambda *span: looked_at.append(text := between(*span)) or text)
    work = []
    for count in (300, 1200):
        text = LONG_TURNS[kind](written(name), count)
        parse(turn_of(TEMPLATES[name]), *(text[at : at + 3] for at in range(0, len(text), 3)))
        work.append(sum(map(len, looked_at)))
        looked_at.clear()
    assert work[1] < 4.5 * work[0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_turn_cut_off_anywhere_keeps_what_was_written(name):
    turn, whole = turn_of(TEMPLATES[name]), written(name)
    complete = parse(turn, whole)[2][0][1]
    for end in range(whole.index("007") + 3, whole.index("<b>"), 3):
        _, text, calls, broken = parse(turn, whole[:end])
        if calls:
            assert broken and "007" in calls[0][1] and complete.startswith(calls[0][1].split("<")[0])
        else:
            assert "007" in text and whole[:end].endswith(text)


@pytest.mark.parametrize("name", TEMPLATES)
def test_long_arguments_stream(name):
    parser, whole = TurnParser(turn_of(TEMPLATES[name])), written(name)
    first, *rest = parser.feed(whole[: whole.index("東京") + 2]).tool_calls
    assert first.name == "find" and "".join(delta.arguments for delta in rest).endswith("東京")


@pytest.mark.parametrize(
    "text",
    [
        '<tool_call>\n{"name": "find", "arguments": {"count": oops}}\n</tool_call> Done.',
        'Use <tool_call> like so: <tool_call>{"arguments": {}}</tool_call>',
        '<tool_call>{"name": "find", "arguments": [1]}</tool_call>',
        '<tool_call>{"name": "find", "arguments": {"a": NaN}}</tool_call>',
        "  A <think> tag, and a near miss: <tool_ca",
        " \n",
    ],
)
def test_what_is_not_a_call_stays_text(text):
    assert parse(HERMES, *text) == ("", text, [], False)


@pytest.mark.parametrize(
    ("body", "arguments"),
    [
        ('{"arguments": {"a": 1}, "name": "find"}</tool_call>', {"a": 1}),
        ('{ "name":"find" , "arguments":"{\\"a\\": 1}" }</tool_call>', {"a": 1}),
        ('{"name": "find"}</tool_call>', {}),
        ('{"name": "find", "arguments": {"a": "two\nlines"}}', {"a": "two\nlines"}),
    ],
)
def test_the_liberties_that_models_take(body, arguments):
    _, text, calls, _ = parse(HERMES, *f"On it.\n\n<tool_call>{body}\n")
    assert (text, loaded(calls)) == ("On it.", [("find", arguments)])


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '"7"', '"7"'),
        ({"type": "string"}, "", ""),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "null", None),
        ({"type": ["string", "number"]}, "12", 12),
        ({"type": "boolean"}, "True", True),
        ({"type": "integer"}, "many", "many"),
        ({"type": "array"}, "[1,\n 2]", [1, 2]),
        ({}, "1.5", 1.5),
        ({}, "1.5 kg", "1.5 kg"),
    ],
)
def test_bare_values_are_typed_by_the_schema(schema, text, value):
    tool = {"name": "f", "parameters": {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}}}
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    calls = parse(turn_of(TEMPLATES["Qwen XML"], tools=[tool]), *call)[2]
    assert json.dumps(loaded(calls)) == json.dumps([("f", {"x": value})])


def test_deepseeks_own_flag_types_a_value():
    form = call_format(TEMPLATES["DeepSeek V3.2"])
    call = ("find", {"count": "7", "code": 7, "else": "null", "more": None})  # not as the schema says
    assert loaded(parse(turn_of(TEMPLATES[form.name]), *form.write([call]))[2]) == [call]


def test_a_key_that_is_cut_off_comes_back_as_text():
    start = f"<tool_call>find<arg_key>note</arg_key><arg_value>{'a' * 70}</arg_value>"
    assert parse(turn_of(TEMPLATES["GLM-4.7"]), start + "<arg_key>cou")[1] == "<arg_key>cou"


def test_the_prompt_may_open_or_close_the_reasoning():
    source, text = TEMPLATES["Hermes"], "Hm <tool_call>\n</think>\n\nYes </think>"
    assert parse(turn_of(source, "assistant: <think>\n"), *text)[:2] == ("Hm <tool_call>", "Yes </think>")
    assert parse(turn_of(source, "assistant: <think>"), "Cut o")[:2] == ("Cut o", "")
    assert parse(turn_of(source, "<think>\n\n</think>\n\n"), "<think>a")[:2] == ("", "<think>a")
    assert parse(turn_of("no reasoning"), "<think>a</think>b")[:2] == ("", "<think>a</think>b")
    granite = turn_of("between <think></think> and <response></response>")
    assert parse(granite, *"<think>a</think><response>b</response>")[:2] == ("a", "b")


def test_calls_are_read_only_where_they_are_allowed():
    call, source = '<tool_call>{"name": "find"}</tool_call>', TEMPLATES["Hermes"]
    assert parse(turn_of(source, tools=None), call)[1] == call
    answer = json.dumps({"example": "[TOOL_CALLS]find[ARGS]{}"})
    assert parse(turn_of(TEMPLATES["Mistral"], response_format={"type": "json_object"}), answer)[1] == answer
    for person in ('{"name": "Ann", "parameters": {}}', '{"name": "find", "age": 3}'):
        assert parse(turn_of(TEMPLATES["Llama 3"]), *person)[1:3] == (person, [])


@pytest.mark.parametrize("name", ["Granite 3", "Granite 3.1"])
def test_granite_may_write_either_marker_or_none_as_in_vllm(name):
    turn, calls = turn_of(TEMPLATES[name]), '[{"arguments": {}, "name": "find"}, {"name": "find_all", "arguments": {}}]'
    for marker in ("<|tool_call|>", "<tool_call>", "", "\n"):
        assert parse(turn, *marker, *calls) == ("", "", [("find", "{}"), ("find_all", "{}")], False)
    for text in ('[{"name": "Ann"}]', "[1, 2]", "[a link](there)", f"For example {calls}"):
        assert parse(turn, *text)[1:3] == (text, [])


def test_harmonys_channels():
    start = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
    assert parse(HARMONY, *f"{start}<|channel|>final<|message|>Yes.") == ("Hm.", "Yes.", [], False)
    preamble = "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant"
    call = " to=functions.find<|channel|>commentary json<|message|>{}"
    assert parse(HARMONY, *start, *preamble, *call) == ("Hm.", "Looking.", [("find", "{}")], False)
    assert parse(HARMONY, "No header")[1] == "No header"
    assert parse(HARMONY, *start, *"No second header")[:2] == ("Hm.", "No second header")
    assert parse(HARMONY, *start, *"<|channel|>final Yes, it is.")[1] == "<|channel|>final Yes, it is."
    assert parse(HARMONY, *start, *"<|channel|>fin")[:2] == ("Hm.", "")
