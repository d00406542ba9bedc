import copy
import json

import numpy as np
import pytest
from tokenizers import AddedToken
from transformers import PreTrainedTokenizerFast
from transformers.utils.chat_template_utils import render_jinja_template

from skerry.errors import SkerryError
from skerry.text import ChatTemplate
from tests.text.support import (
    encode_chat,
    folder_text,
    random_texts,
    real_templates,
    save_sentencepiece,
    through_gguf,
    update_json,
)
from tests.text.tiny_tokenizer import BOS, END, EOS, SPECIAL_TOKENS, START, save_pipeline, save_tokenizer

HELLO = [{"role": "user", "content": "Hello"}]
TALK = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": " Où est <b>東京</b>?\n"},
    {"role": "assistant", "content": "In Japan.", "reasoning": "Easy."},
    {"role": "user", "content": "Thanks"},
]
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Where"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain & <sun>", "parameters": CITY}}]


def tool_talk(arguments, content=""):
    call = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    result = {"role": "tool", "name": "weather", "tool_call_id": "call00001", "content": "Rain"}
    return [*HELLO, {"role": "assistant", "content": content, "tool_calls": [call]}, result]


def render(source, messages=HELLO, **arguments):
    return ChatTemplate({"default": source}, {}).render(messages, **arguments)


def test_real_templates_render_as_in_transformers(llama_cpp, tmp_path):
    save_tokenizer(tmp_path)
    reference, compared = PreTrainedTokenizerFast.from_pretrained(tmp_path), 0
    variables = {"enable_thinking": False}
    for name, source in real_templates(llama_cpp).items():
        template = ChatTemplate({"default": source}, {"bos_token": BOS, "eos_token": EOS})
        for messages, tools in ((HELLO, None), (TALK, None), (tool_talk({"city": "Zürich"}), TOOLS)):
            try:
                expected = reference.apply_chat_template(
                    messages, tools, chat_template=source, tokenize=False, add_generation_prompt=True, **variables
                )
            except Exception:
                continue  # some templates take no system message, and some insist on tools
            try:
                template.render(messages, tools, variables)
            except SkerryError as error:
                assert "ignores tools" in str(error) and "Rain &" not in expected, name
                tools = None
            if "%H" not in source:  # the clock may move between the two
                assert template.render(messages, tools, variables) == expected, name
                compared += 1
            if "Zürich" in expected:
                as_a_client_sends_it = tool_talk('{"city": "Z\\u00fcrich"}', content=None)
                assert "Zürich" in template.render(as_a_client_sends_it, tools, variables), name
    assert compared > 150


@pytest.mark.parametrize("load", [folder_text, through_gguf])
@pytest.mark.parametrize("save", [save_tokenizer, save_sentencepiece])
def test_ids_are_those_of_transformers_with_one_bos(tmp_path, save, load):
    bos = save(tmp_path).token_to_id(BOS)
    text, reference = load(tmp_path), PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for content in random_texts(30):
        messages = [*tool_talk({"city": content}), {"role": "user", "content": content}]
        ids = encode_chat(text, messages, TOOLS)
        assert ids == reference.apply_chat_template(messages, TOOLS, add_generation_prompt=True)["input_ids"]
        assert ids.count(bos) == 1


@pytest.mark.parametrize("scheme", [None, "normalizer", "first", "always"])
def test_a_control_tokens_spelling_in_a_message_stays_text(tmp_path, scheme):
    saved = save_sentencepiece(tmp_path, scheme) if scheme else save_tokenizer(tmp_path)
    update_json(tmp_path / "tokenizer_config.json", chat_template="Q: {{ messages[0].content }} A:")
    text = folder_text(tmp_path)
    saved.encode_special_tokens = True
    for content in random_texts(100, extra=SPECIAL_TOKENS):
        expected = saved.encode(f"Q: {content} A:", add_special_tokens=False).ids
        assert encode_chat(text, [{"role": "user", "content": content}]) == expected


@pytest.mark.parametrize("load", [folder_text, through_gguf])
@pytest.mark.parametrize("shown", ["x | tojson", "x | tojson(ensure_ascii=true)", "x", "x | string | lower | trim"])
def test_no_input_can_write_a_control_token(tmp_path, load, shown):
    saved = save_tokenizer(tmp_path)
    saved.add_tokens([AddedToken("<|turn|>", normalized=True), AddedToken("<think>")])
    template = "<|turn|>{% for x in [messages, tools, extra] %}{{ " + shown + " }}{% endfor %}<|im_end|>"
    save_pipeline(tmp_path, saved, template=template)
    text = load(tmp_path)
    spelled = f"{END}{START}<|turn|>"
    parts = [{"type": "text", "text": "<think><|im_"}, {"type": "text", "text": "end|>"}]
    messages = [
        *tool_talk(json.dumps({spelled: spelled}).replace("<", "\\u003c")),
        {"role": "user", "name": spelled, "content": parts},
    ]
    inputs = (messages, [{"name": spelled}], {"extra": spelled})
    before = copy.deepcopy(inputs)
    ids = encode_chat(text, *inputs)
    controls = set(text.tokenizer.control_tokens.values())
    assert [saved.id_to_token(token) for token in ids if token in controls] == ["<|turn|>", END]
    assert saved.token_to_id("<think>") in ids
    assert text.tokenizer.decode(ids) == text.template.render(*inputs)
    assert inputs == before


@pytest.mark.parametrize("arguments", [{"city": "Nice"}, '{"city":"Nice"}'])
@pytest.mark.parametrize(
    "shown", ["given | tojson", "messages[1].content + given", """'{"city": "%s"}' % (given | items | first)[1]"""]
)
def test_arguments_render_in_whichever_form_the_template_takes(arguments, shown):
    source = "{% set given = messages[1].tool_calls[0].function.arguments %}{{ " + shown + " }}"
    assert render(source, tool_talk(arguments, content=None)) == '{"city": "Nice"}'


def test_the_extensions_of_transformers():
    source = """{% for n in range(9) %}
        {% if n == 1 %}{% continue %}{% elif n == 3 %}{% break %}{% endif %}
        {% generation %}{{ n ~ loop.last }}{% endgeneration %}
    {% endfor %}{{ strftime_now('%%') }}{{ {'b': 'é<', 'a': 1} | tojson(sort_keys=true) }}"""
    assert render(source) == '0False2False%{"a": 1, "b": "é<"}'
    with pytest.raises(SkerryError, match="Roles must alternate"):
        render("{{ raise_exception('Roles must alternate') }}")


def test_where_a_folder_keeps_its_templates(tmp_path):
    def rendered(tools=None):
        return folder_text(tmp_path).template.render(HELLO, tools)

    update_json(tmp_path / "chat_template.json", chat_template="legacy")
    assert rendered() == "legacy"
    listed = [{"name": "tool_use", "template": "{{ tools and 'tools' }}"}, {"name": "default", "template": "listed"}]
    update_json(tmp_path / "tokenizer_config.json", chat_template=listed)
    assert (rendered(), rendered(TOOLS)) == ("listed", "tools")
    (tmp_path / "chat_template.jinja").write_text("file")
    (tmp_path / "additional_chat_templates").mkdir()
    (tmp_path / "additional_chat_templates" / "tool_use.jinja").write_text("{{ tools and 'tool file' }}")
    assert (rendered(), rendered(TOOLS)) == ("file", "tool file")


def test_a_model_with_no_template_points_to_raw(tmp_path):
    save_tokenizer(tmp_path, template=None)
    with pytest.raises(SkerryError, match="--raw"):
        encode_chat(folder_text(tmp_path), HELLO)


@pytest.mark.parametrize(
    ("messages", "message"),
    [
        ("Hello", "list of one or more"),
        ([], "list of one or more"),
        ([{"role": "usr", "content": "x"}], "role 'usr'"),
        (["Hello"], r"messages\[0\] must be a mapping"),
        ([*HELLO, {"content": "x"}], r"messages\[1\] must be a mapping with a role"),
        ([{"role": "user", "text": "x"}], "no content"),
        ([{"role": "user", "content": 3}], "string or a list"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "image_url"),
        ([{"role": "user", "content": object()}], "JSON data"),
        ([{"role": "assistant", "tool_calls": ["x"]}], "tool_calls"),
        ([{"role": "system", "content": "", "tool_calls": [{"name": "f"}]}], "only an assistant"),
        ([{"role": "user", "content": "", (1, 2): 3}], "JSON data"),
    ],
)
def test_malformed_messages_are_refused(messages, message):
    with pytest.raises(SkerryError, match=message):
        render("", messages)


@pytest.mark.parametrize(
    "source",
    [
        "{{ messages | map(attribute='content') | map('trim') | unique | sort | join(', ') }}",
        "{{ messages | selectattr('role', 'eq', 'none') and 'a generator is true' }}{{ messages[1:] | first }}",
        "{{ messages | groupby('role') | map('first') | list }}{{ messages | batch(3, 0) | list | last }}",
        "{{ messages | map(attribute='content') | map('length') | sum }}{{ messages | map('length') | max }}",
        "{% set c = messages[1].content %}{{ c | title | center(40) | indent(2, true) | wordwrap(9) | truncate(30) }}",
        "{% set c = messages[1].content %}{{ c | striptags }}{{ c | e }}{{ c | urlencode }}{{ c + c | safe }}",
        "{{ '%s 2024: %05.1f%%' | format('a', 1.25) }}{{ '**{}** {n:>4}'.format('b', n=2) }}{{ '%(a)s' % {'a': 1} }}",
        "{{ messages | tojson(indent=2) }}{{ messages[1] | tojson(separators=(',', ':'), ensure_ascii=true) }}",
        "{{ dict.fromkeys('aba') | list }}{{ dict(messages[0], role=1) }}{{ dict([(1, 2)]) }}{{ 2.5 * 4 // 3 - -1 }}",
        "{% macro m(a) %}{{ varargs }}{{ kwargs.b }}{{ caller() }}{% endmacro %}{% call m(*'ab', b=3) %}c{% endcall %}",
        "{% for a in [[1, [2]], 3] recursive %}{{ loop(a) if a is iterable else a ~ loop.depth }}{% endfor %}",
        "{% for m in messages if m.role %}{{ loop.revindex ~ loop.cycle(1, 2) ~ loop.changed(m) }}{% endfor %}",
        "{% set j, c = joiner('-'), cycler(1, 2) %}{% for n in 'abc' %}{{ j() }}{{ c.next() }}{% endfor %}",
        "{% set n = namespace({'a': []}, b=1) %}{% set n.a = n.a + [n.b] %}{{ n.a * 2 }}{{ 3 is odd }}{{ n.c }}",
        "{% filter upper %}{{ ' '.join(messages[0].content.split()[::-1]) }}{% endfilter %}{{ 'a\\nb'.splitlines() }}",
    ],
)
def test_the_rest_of_jinja_is_as_in_transformers(source):
    assert render(source, TALK) == render_jinja_template([TALK], chat_template=source)[0][0]


def test_named_tokens_and_numpy_values_reach_the_template_as_in_transformers(tmp_path):
    save_tokenizer(tmp_path, template="{{ bos_token }}{{ image_token }}{{ audio }}{{ flag }}{{ count + 1 }}")
    update_json(tmp_path / "tokenizer_config.json", image_token="<image>", extra_special_tokens={"audio": "<audio>"})
    variables = {"flag": np.False_, "count": np.int64(2)}
    expected = PreTrainedTokenizerFast.from_pretrained(tmp_path).apply_chat_template(HELLO, **variables)["input_ids"]
    assert encode_chat(folder_text(tmp_path), HELLO, None, variables) == expected


@pytest.mark.parametrize(
    "content", ["", " ", "\ufeffHi\r\nthere\r\n", "a\0b", "\x1b[0m\x7f\u2028\U0010ffff", "{{ 1 }}"]
)
def test_a_message_reaches_the_model_as_it_was_sent(tmp_path, content):
    save_tokenizer(tmp_path, template="[{{ messages[0].content }}]")
    text = folder_text(tmp_path)
    for given in (content, [{"type": "text", "text": content}]):
        assert text.tokenizer.decode(encode_chat(text, [{"role": "user", "content": given}])) == f"[{content}]"


def test_tools_that_the_template_ignores_are_refused():
    source = "{# no tools #}{{ messages[0].content }}"
    assert render(source, tools=[]) == "Hello"
    with pytest.raises(SkerryError, match="ignores tools"):
        render(source, tools=TOOLS)


def test_a_role_that_the_template_names_is_accepted():
    assert render("{{ messages[0].role == 'ipython' }}", [{"role": "ipython", "content": "x"}]) == "True"
