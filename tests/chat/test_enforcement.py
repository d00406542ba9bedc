"""A model with random weights writes noise, so whatever form its answers have comes from the constraint."""

import json
import random
from typing import Annotated, Literal

import numpy as np
import pytest
from pydantic import BaseModel, ConfigDict, Field

import skerry
from skerry.errors import SkerryError
from skerry.text.chat.grammar import turn_grammar
from skerry.text.chat.guidance import Guide
from skerry.text.chat.schemas import branches
from tests.api.tiny_chat import END, save_chat_model
from tests.chat.samples import ASK, SINGLE, TEMPLATES, TOOLS, parse, turn_of
from tests.processes import modules_after, python
from tests.text.support import folder_text, save_sentencepiece, through_gguf
from tests.text.tiny_tokenizer import save_pipeline, save_tokenizer


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Place(Strict):
    floor: Annotated[int, Field(ge=1, le=9)]


class Booking(Strict):
    code: Annotated[str, Field(pattern=r"^0\d{2}$")]
    name: Annotated[str, Field(max_length=4)] | None
    kind: Literal["1", "two"]
    places: Annotated[list[Place], Field(max_length=2)]
    paid: bool = False


SHAPES = {"book": Booking, "book_place": Place}
BOOKING_TOOLS = [{"name": name, "parameters": shape.model_json_schema()} for name, shape in SHAPES.items()]
FORMAT = {"type": "json_schema", "json_schema": {"name": "booking", "schema": Booking.model_json_schema()}}
CLOSED = {"opening": "<think></think>"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    save_chat_model(folder)
    return folder


def load(folder, name):
    (folder / "other.jinja").write_text(TEMPLATES[name], "utf-8-sig")
    return skerry.load(folder, chat_template=folder / "other.jinja", threads=1)


@pytest.fixture(scope="module")
def hermes(folder):
    with load(folder, "Hermes") as model:
        yield model


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_random_model_gives_valid_calls_and_answers(folder, name):
    with load(folder, name) as model:
        # Noise would never close a reasoning block, so Harmony is kept from starting "analysis".
        bias = {END: 20, model.encode("a")[0]: -50}
        options = {"chat_template_kwargs": CLOSED, "logit_bias": bias, "seed": len(name)}
        named = {"type": "function", "function": {"name": "book"}}
        for choice in (named, "required"):
            done = model.chat(ASK, BOOKING_TOOLS, tool_choice=choice, parallel_tool_calls=False, **options)
            (call,) = done.tool_calls
            assert (done.finish_reason, done.text) == ("tool_calls", "")
            assert choice == "required" or call.name == "book"
            SHAPES[call.name].model_validate_json(call.arguments)
        done = model.chat(ASK, response_format=FORMAT, **options)
        assert done.finish_reason == "stop"
        Booking.model_validate_json(done.text)


def test_a_turn_goes_back_into_the_conversation(hermes):
    request = {"tool_choice": {"name": "book_place"}, "chat_template_kwargs": CLOSED, "seed": 1}
    done = hermes.chat(ASK, BOOKING_TOOLS, **request)
    messages = [*ASK, done.message, {"role": "tool", "tool_call_id": done.tool_calls[0].id, "content": "Booked"}]
    stream = hermes.stream_chat(messages, BOOKING_TOOLS)
    assert json.dumps(json.loads(done.tool_calls[0].arguments)) in hermes.decode(stream.request.tokens)
    assert stream.prompt_tokens == hermes.count_chat_tokens(messages, BOOKING_TOOLS)
    assert hermes.count_chat_tokens([{"role": "user", "content": "a" * 3 * hermes.context}]) > 3 * hermes.context

    assert hermes.stream_chat(ASK, BOOKING_TOOLS, tool_choice="none").prompt_tokens == hermes.count_chat_tokens(ASK)

    cut = hermes.chat(ASK, BOOKING_TOOLS, max_tokens=30, **request)
    assert (cut.finish_reason, cut.tool_calls, cut.text) == ("length", [], hermes.decode(done.tokens[:30]))


def allowing(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": [*tools, {"type": "web_search"}]}}


def test_only_the_allowed_tools_are_offered(hermes):
    request = {"chat_template_kwargs": CLOSED, "seed": 1, "max_tokens": 100}
    for mode in ("auto", "required"):
        done = hermes.chat(ASK, BOOKING_TOOLS, tool_choice=allowing(mode, "book_place"), **request)
        assert done.tokens == hermes.chat(ASK, BOOKING_TOOLS[1:], tool_choice=mode, **request).tokens
    assert {call.name for call in done.tool_calls} == {"book_place"}
    assert hermes.count_chat_tokens(ASK, BOOKING_TOOLS, tool_choice=allowing("auto")) == hermes.count_chat_tokens(ASK)


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"tools": TOOLS, "tool_choice": allowing("auto", "fnd")}, "find, find_all"),
        ({"tools": TOOLS, "tool_choice": allowing("any", "find")}, '"mode": "auto" or "required"'),
        ({"tool_choice": "required"}, "no tools"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice must be"),
        ({"tools": TOOLS, "tool_choice": {"function": {"name": "fnd"}}}, "find, find_all"),
        ({"tools": TOOLS * 2}, "Two tools"),
        ({"tools": [{"type": "web_search"}]}, r"tools\[0\] must be a function"),
        ({"response_format": {"type": "json_schema"}}, "response_format must be"),
        *(
            ({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}, f"be enforced.*{cause}")
            for schema, cause in [
                ({"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}}, "uniqueItems"),
                ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
                ({"$ref": "#/$defs/missing"}, "missing"),
            ]
        ),
    ],
)
def test_a_bad_request_is_refused_before_any_work(hermes, request_, message):
    with pytest.raises(SkerryError, match=message):
        hermes.stream_chat(ASK, **request_)


@pytest.mark.parametrize(
    ("messages", "tools"),
    [
        ([{"role": "user", "content": [{"type": "text", "text": "word " * 10**5}]}], None),
        ([{"role": "user", "content": "word " * 1000}] * 100, None),
        (ASK, [{"name": "f", "parameters": {}}, {"name": "word_" * 10**5}]),
    ],
)
def test_a_chat_far_past_the_context_is_refused_without_tokenizing_it_all(hermes, messages, tools):
    with pytest.raises(SkerryError, match=rf"has about \d+ tokens, and the context holds {hermes.context}"):
        hermes.stream_chat(messages, tools)


def test_what_cannot_be_enforced_or_read_is_refused(folder):
    with pytest.raises(SkerryError, match="does not know how"):
        turn_of("{{ tools }}", tool_choice="required")
    tool = {"name": "f", "parameters": {"type": "object", "minProperties": 1}}
    with pytest.raises(SkerryError, match="minProperties"):
        turn_grammar(turn_of(TEMPLATES["Qwen XML"], tools=[tool], tool_choice="required"))
    with pytest.raises(SkerryError, match=r"missing\.jinja"):
        skerry.load(folder, chat_template=folder / "missing.jinja")


def test_llguidance_is_not_imported_until_it_is_needed():
    assert "llguidance" not in modules_after("import skerry.api.model")


class Walker:
    """Drives a constraint with no model, over a vocabulary that has merges and markers."""

    def __init__(self, text):
        self.tokenizer, self.end = text.tokenizer, min(text.end_tokens)
        self.guide = Guide(text.tokenizer, text.tokenizer.pipeline.get_vocab_size() + 5, text.end_tokens)

    def allows(self, turn, text):
        constraint = self.guide.constraint(turn_grammar(turn))
        for token in [*self.tokenizer.encode_shielded(text), self.end]:
            if token not in self.allowed(constraint):
                return False
            constraint.advance(token)
        return True

    def wander(self, turn, chooser):
        constraint, data = self.guide.constraint(turn_grammar(turn)), b""
        while self.end not in (allowed := self.allowed(constraint)):
            token = int(chooser.choice(allowed))
            data += self.tokenizer.spell(token)
            constraint.advance(token)
        return data.decode()

    @staticmethod
    def allowed(constraint):
        return np.flatnonzero(np.unpackbits(constraint.mask().view(np.uint8), bitorder="little"))


def add_markers(folder, tokenizer):
    tokenizer.add_special_tokens(["<tool_call>", "<|tool_call|>", "<|channel|>", "<|message|>", "[TOOL_CALLS]"])
    tokenizer.add_tokens(["<think>", "</think>"])
    save_pipeline(folder, tokenizer)


@pytest.fixture(scope="module")
def walker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markers")
    add_markers(folder, save_tokenizer(folder))
    return Walker(folder_text(folder))


@pytest.mark.parametrize("name", TEMPLATES)
def test_what_each_choice_allows(walker, name):
    source, form = TEMPLATES[name], turn_of(TEMPLATES[name]).calls
    thought, final = "<think>\nHm <b>.\n</think>\n\n", ""
    if name == "Harmony":
        thought, final = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant", "<|channel|>final<|message|>"
    call = ("find", {"code": "007", "count": 7})
    one, two = (form.write([call] * count).replace("[CALL_ID]", "[CALL_ID]abcdefgh") for count in (1, 2))
    texts = {"one": one, "two": two, "text": f"{final}Hello <b>", "json": final + '{"a": [1, 2]}'}
    texts["unknown"] = one.replace("find", "lose")
    several = set() if name in SINGLE else {"two"}
    for request, expected in [
        ({"tool_choice": "none"}, {"text", "json"}),
        ({"tool_choice": "required"}, {"one"} | several),
        ({"tool_choice": {"name": "find_all"}}, set()),
        ({"parallel": False}, {"one", "text", "json"}),
        ({"response_format": {"type": "json_object"}}, {"one", "json"} | several),
    ]:
        for lead in ("", thought):
            turn = turn_of(source, **request)
            assert {key for key, text in texts.items() if walker.allows(turn, lead + text)} == expected, (request, lead)
    if name != "Harmony":
        turn = turn_of(source, "<think>\n", tool_choice="required")
        assert walker.allows(turn, f"Hm.\n</think>\n\n{one}") and not walker.allows(turn, one)


@pytest.mark.parametrize(("name", "form"), [("Llama 3", "%s"), ("Granite 3.1", "[%s]")])
def test_a_call_with_no_marker_cannot_pass_for_text_and_escape_its_schema(walker, name, form):
    turn = turn_of(TEMPLATES[name], tools=[TOOLS[0]["function"] | {"strict": True}])
    key = turn.calls.arguments_key
    assert walker.allows(turn, form % json.dumps({"name": "find", key: {"count": 7}}))
    for first in ({}, {key: None}, {"type": "function"}):
        text = form % json.dumps(first | {"name": "find", key: {"count": "seven"}})
        assert parse(turn, text)[2] and not walker.allows(turn, text)


def test_what_openai_lets_a_request_leave_out(walker):
    turn = turn_of(TEMPLATES["Mistral"], tool_choice={"name": "find_all"})  # it has no parameters
    assert walker.allows(turn, "[TOOL_CALLS]find_all[ARGS]{}")
    assert not walker.allows(turn, '[TOOL_CALLS]find_all[ARGS]{"a":1}')
    turn = turn_of("", tools=None, response_format={"type": "json_schema", "json_schema": {"name": "any"}})
    assert walker.allows(turn, '{"a":1}') and not walker.allows(turn, "a")


def test_a_schema_costs_no_more_than_its_size():
    loop = {"anyOf": [{"$ref": "#/$defs/loop"}] * 300 + [{"enum": list("abc")}]}
    assert sorted(each["const"] for each in branches(loop, {"$defs": {"loop": loop}})) == list("abc")
    tool = {"name": "f", "parameters": {"properties": {f"p{at}": {"minimum": at} for at in range(300)}}}
    grammar = turn_grammar(turn_of(TEMPLATES["Qwen XML"], tools=[tool], tool_choice="required"))
    assert len(grammar) < 20 * len(json.dumps(tool))


@pytest.mark.parametrize("name", ["Mistral", "Qwen XML"])
def test_a_chain_of_references_cannot_overflow_the_stack(walker, name):
    def constrain(links):
        definitions = {f"d{at}": {"items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(links)} | {f"d{links}": {}}
        tool = {"name": "f", "parameters": {"properties": {"a": {"$ref": "#/$defs/d0"}}, "$defs": definitions}}
        walker.guide.constraint(turn_grammar(turn_of(TEMPLATES[name], tools=[tool], tool_choice="required")))

    constrain(150)
    with pytest.raises(SkerryError, match="levels deep"):
        constrain(5000)


ON_A_SMALL_STACK = """
import sys, threading, skerry
chain = {f"d{at}": {"items": {"$ref": f"#/$defs/d{at + 1}"}} for at in range(200)} | {"d200": {}}
form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"$ref": "#/$defs/d0", "$defs": chain}}}
with skerry.load(sys.argv[1], threads=1) as model:
    ask = lambda: model.chat([{"role": "user", "content": "Hi"}], response_format=form, max_tokens=2)
    ask()
    threading.stack_size(256 << 10)
    asker = threading.Thread(target=lambda: print(ask().finish_reason))
    asker.start()
    asker.join()
"""


def test_the_longest_chain_of_references_needs_no_room_on_the_callers_stack(tmp_path):
    save_chat_model(tmp_path)
    assert python("-c", ON_A_SMALL_STACK, tmp_path).stdout.strip() in ("length", "stop")


def test_json_may_be_compact_or_indented_but_not_padded_for_ever(walker):
    turn = turn_of("", tools=None, response_format={"type": "json_object"})
    assert walker.allows(turn, '{"a":[1,2]}') and walker.allows(turn, '{\n  "a": [\n    1\n  ]\n}')
    assert not walker.allows(turn, '{"a":' + " " * 50 + "1}") and not walker.allows(turn, "{\n\n\n}")


@pytest.mark.parametrize("load_text", [folder_text, through_gguf])
@pytest.mark.parametrize("save", [save_tokenizer, save_sentencepiece])
def test_any_path_through_the_masks_is_valid(tmp_path, save, load_text):
    add_markers(tmp_path, save(tmp_path))
    walker, chooser = Walker(load_text(tmp_path)), random.Random(0)
    for name in sorted(TEMPLATES.keys() - {"Harmony"}):
        turn = turn_of(TEMPLATES[name], "</think>", BOOKING_TOOLS, tool_choice="required")
        _, text, calls, broken = parse(turn, walker.wander(turn, chooser))
        assert calls and not text and not broken
        for tool, arguments in calls:
            SHAPES[tool].model_validate_json(arguments)
