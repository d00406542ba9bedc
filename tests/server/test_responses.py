import json

import openai
import pytest

from tests.server.client_types import RESPONSES
from tests.server.harness import HI, THOUGHT_AND_CALLS

TOOLS = RESPONSES.tools()


def both_ways(served, puppet, script, **request):
    puppet.say(script)
    with served.openai.responses.stream(model="any", **request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    puppet.say(script)
    return events, streamed, served.openai.responses.create(model="any", **request)


def test_text_equals_the_python_api(served, model):
    expected = model.chat([{"role": "system", "content": "Be brief"}, *HI], max_tokens=9, temperature=0)
    request = {"model": "any", "instructions": "Be brief", "input": "Hi", "max_output_tokens": 9, "temperature": 0}
    whole = served.openai.responses.create(**request, include=["message.output_text.logprobs"])
    events = list(served.openai.responses.create(**request, stream=True))
    assert "".join(event.delta for event in events if event.type == "response.output_text.delta") == expected.text
    assert events[-1].type == "response.incomplete"
    for response in (whole, events[-1].response):
        assert (response.output_text, response.incomplete_details.reason) == (expected.text, "max_output_tokens")
        assert (response.usage.input_tokens, response.usage.output_tokens) == (expected.prompt_tokens, 9)
    assert len(whole.output[0].content[0].logprobs) == 9


def test_items_go_out_and_come_back(served, puppet, seen):
    events, *responses = both_ways(served, puppet, THOUGHT_AND_CALLS, input="Hi", tools=TOOLS)
    for response in responses:
        thought, _, *calls = response.output
        assert (thought.content[0].text, response.output_text, response.status) == ("Ask.", "Wait.", "completed")
        assert [json.loads(call.arguments)["city"] for call in calls] == ["007", "Tromsø"]
    deltas = [event.delta for event in events if event.type == "response.function_call_arguments.delta"]
    assert "".join(deltas) == "".join(call.arguments for call in calls)
    result = {"type": "function_call_output", "call_id": calls[0].call_id, "output": "Rain"}
    served.openai.responses.create(model="any", input=[*HI, *response.output, result], tools=TOOLS, max_output_tokens=1)
    assert seen[-1].endswith(f"{THOUGHT_AND_CALLS}<|end|><|turn|>tool: Rain<|end|><|turn|>assistant: ")


def test_logprobs_are_those_of_the_text_alone(served, puppet):
    events, _, whole = both_ways(served, puppet, THOUGHT_AND_CALLS, input="Hi", tools=TOOLS, top_logprobs=1)
    [done] = [event for event in events if event.type == "response.output_text.done"]
    for entries in (done.logprobs, whole.output[1].content[0].logprobs):
        assert "".join(entry.token for entry in entries) == "Wait."


def test_a_request_such_as_codex_sends(served, puppet, seen):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "lark", "definition": "start"}}
    tools = [{"type": "web_search"}, patch, {"type": "namespace", "name": "mcp", "description": "", "tools": TOOLS}]
    script = (
        '<tool_call>{"name": "patch", "arguments": {"input": "a\\nb"}}</tool_call>'
        '<tool_call>{"name": "mcp__weather", "arguments": {"city": "Oslo"}}</tool_call>'
    )
    history = [
        {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Rules"}]},
        *HI,
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "opaque"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed"},
        {"type": "custom_tool_call", "call_id": "c", "name": "patch", "input": "old"},
        {"type": "custom_tool_call_output", "call_id": "c", "output": [{"type": "input_text", "text": "Done"}]},
    ]
    request = {"store": False, "include": ["reasoning.encrypted_content"], "prompt_cache_key": "k"}
    request |= {"reasoning": {"effort": "medium", "summary": "auto"}, "extra_body": {"client_metadata": {"a": "b"}}}
    _, *responses = both_ways(served, puppet, script, instructions="Code", input=history, tools=tools, **request)
    for custom, function in (response.output for response in responses):
        assert (custom.type, custom.name, custom.input) == ("custom_tool_call", "patch", "a\nb")
        assert (function.type, function.namespace, function.name) == ("function_call", "mcp", "weather")
    assert "web_search" not in seen[-1] and "opaque" not in seen[-1]
    assert all(text in seen[-1] for text in ("Code", "Rules", '{"input": "old"}', "tool: Done"))


def test_text_format_is_enforced(served, puppet):
    puppet.say('"maybe"')
    form = {"type": "json_schema", "name": "x", "schema": {"enum": ["yes", "no"]}}
    response = served.openai.responses.create(model="any", input="Hi", text={"format": form}, temperature=0)
    assert json.loads(response.output_text) in ("yes", "no")


@pytest.mark.parametrize(
    ("field", "said"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"truncation": "auto"}, "truncation"),
        ({"tool_choice": {"type": "web_search"}}, "hosted"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "item_reference"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "f"}]}]}, "input_image"),
    ],
)
def test_what_cannot_be_done_gets_a_400(served, field, said):
    with pytest.raises(openai.BadRequestError, match=said):
        served.openai.responses.create(**{"model": "any", "input": "Hi"} | field)
