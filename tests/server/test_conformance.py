"""Every field of the clients' request types is sent, and every answer and event is held to their response types."""

import json
import re
from pathlib import Path

import anthropic.types
import numpy as np
import openai.types
import pytest

from tests.server.client_types import (
    APIS,
    CHAT,
    COMPLETIONS,
    COUNTING,
    GENERATING,
    MESSAGES,
    RESPONSES,
    error_of,
    fields_of,
    strictly,
    variations,
)
from tests.server.harness import THOUGHT_AND_CALLS, UNFINISHED_CALL

MANUAL = (Path(__file__).parents[2] / "docs/server.md").read_text("utf-8")
# What only the providers' own servers can run or read; citations, which repeat other text; and an answer's schema.
LEFT_OUT = re.compile(
    r'"type": "(mcp_\w+|\w+_tool_result|redacted_thinking|(file|web)_search_call|tool_search|shell'
    r'|\w+_(citation|location)|json_schema)"'
)
# The values of a field may be wrong together with the rest of a request.
MISMATCHES = "there are no tools|the tools are: none|needs logprobs|response_format must be|tool_choice must be"
NOT_FOR_CHAT = "has a part of type|earlier tool call has no name|only an assistant's message can"


def documented(api, heading):
    """The fields in one cell of the manual's table, with those that it gives for every API."""
    rows = [line.split("|")[1:-1] for line in MANUAL.splitlines() if line.startswith("|")]
    column = next(row.index(f" {heading} ") for row in rows if f" {heading} " in row)
    cells = [row[column] for row in rows if row[0].strip() in ("all", api.name)]
    return set(re.findall(r"`(\w+)", "".join(cells)))


@pytest.mark.parametrize("api", GENERATING, ids=str)
def test_each_field_is_honoured_refused_or_ignored_as_the_manual_says(served, seen, api):
    plain, honoured, refused = api.parse(api.least).job(), {"stream"}, set()
    for name, value in variations(api):
        body = api.least | {name: value}
        response = served.http.post(api.path, json=body)
        if response.status_code == 200:
            strictly(api.whole, response.text)
            if api.parse(body).job() != plain:
                honoured.add(name)
                lost = [words for words in re.findall(r"said_\w+", json.dumps(value)) if words not in seen[-1]]
                assert not lost or LEFT_OUT.search(json.dumps(value)), value
        else:
            said = error_of(api, response).message
            assert response.status_code == 400, value
            assert re.search(f"is not supported|{MISMATCHES}|{NOT_FOR_CHAT}", said), value
            (refused if said.startswith(f"{name} is not supported") else honoured).add(name)
    honoured |= {"stream_options"} & api.body.model_fields.keys()  # which changes the events, and not the job
    known = fields_of(api.request).keys()
    assert known & honoured == known & documented(api, "honoured")
    assert refused == known & documented(api, "refused")
    assert known - honoured - refused == known & documented(api, "ignored")


def test_counting_takes_every_field_and_agrees_with_generating(served):
    for name, value in variations(COUNTING)[::5]:
        body = COUNTING.least | {name: value}
        counted = served.http.post(COUNTING.path, json=body)
        generated = served.http.post(MESSAGES.path, json=body | {"max_tokens": 1})
        if generated.status_code == 200:
            usage = generated.json()["usage"]
            expected = usage["input_tokens"] + usage["cache_read_input_tokens"]
            assert strictly(COUNTING.whole, counted.text).input_tokens == expected, value
        elif counted.status_code != 200:
            assert error_of(COUNTING, counted) == error_of(MESSAGES, generated)


@pytest.mark.parametrize("api", GENERATING, ids=str)
def test_null_is_the_same_as_leaving_out(api):
    nulls = dict.fromkeys([*fields_of(api.request), *api.body.model_fields])
    assert api.parse(nulls | api.least) == api.parse(api.least)


def events_of(api, response):
    """As raw data, once each has been held to its type and to the name that it came under."""
    assert response.headers["content-type"].startswith("text/event-stream") and response.text.endswith("\n\n")
    events = []
    for frame in response.text.split("\n\n")[:-1]:
        fields = dict(line.split(": ", 1) for line in frame.split("\n"))
        if fields.get("data", "[DONE]") == "[DONE]" or fields.get("event") == "ping":
            continue
        event = json.loads(text := fields["data"])
        assert fields.get("event") == event.get("type")
        if api is COMPLETIONS:  # its type lacks the null that OpenAI itself streams
            text = text.replace('"finish_reason":null', '"finish_reason":"stop"')
        if "error" not in event:
            strictly(api.event, text, ("reasoning_content", "store", "name"))  # the spec has it, and the client not
        events.append(event)
    return events


def order_of(events):
    return " ".join(event["type"].removeprefix("response.") for event in events) + " "


def check_choices(events, whole):
    *chunks, last = events
    assert last["choices"] == [] and all(chunk["usage"] is None for chunk in chunks)
    assert last["usage"]["completion_tokens"] == whole["usage"]["completion_tokens"]
    assert last["usage"]["total_tokens"] == last["usage"]["prompt_tokens"] + last["usage"]["completion_tokens"]
    assert len({event["id"] for event in events}) == 1
    [choice], parts = whole["choices"], [chunk["choices"][0] for chunk in chunks]
    assert [part["finish_reason"] for part in parts] == [None] * (len(parts) - 1) + [choice["finish_reason"]]
    text = "".join(part.get("text") or part.get("delta", {}).get("content", "") for part in parts)
    assert text == (choice["text"] if "text" in choice else choice["message"]["content"] or "")
    return choice["finish_reason"]


def check_response(events, whole):
    def part(kind):
        return f"content_part.added ({kind}.delta )+{kind}.done content_part.done "

    call = "(function_call_arguments.delta )*function_call_arguments.done "
    item = f"output_item.added ({part('output_text')}|{part('reasoning_text')}|{call})output_item.done "
    order = order_of(events).replace("in_progress ", "")  # which is also the heartbeat
    assert re.fullmatch(f"created ({item})*{whole['status']} ", order)
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    output = events[-1]["response"]["output"]
    assert output == [event["item"] for event in events if event["type"] == "response.output_item.done"]
    for index, (item, same) in enumerate(zip(output, whole["output"], strict=True)):
        deltas = [
            e["delta"] for e in events if "delta" in e and (e["output_index"], e["item_id"]) == (index, item["id"])
        ]
        assert "".join(deltas) == (same["arguments"] if "arguments" in same else same["content"][0]["text"])
    return whole["status"]


def check_message(events, whole):
    block = "content_block_start (content_block_delta )*content_block_stop "
    assert re.fullmatch(f"message_start ({block})*message_delta message_stop ", order_of(events))
    started = [(e["index"], e["content_block"]["type"]) for e in events if e["type"] == "content_block_start"]
    assert started == list(enumerate(block["type"] for block in whole["content"]))
    assert events[-2]["delta"]["stop_reason"] == whole["stop_reason"]
    for key in ("output_tokens", "output_tokens_details"):
        assert events[-2]["usage"][key] == whole["usage"][key]
    return whole["stop_reason"]


CHECKS = {CHAT: check_choices, COMPLETIONS: check_choices, RESPONSES: check_response, MESSAGES: check_message}


@pytest.mark.parametrize("api", GENERATING, ids=str)
@pytest.mark.parametrize(
    ("script", "most", "endings"),
    [
        ("Rain é", 300, "stop stop completed end_turn"),
        ("", 300, "stop stop completed end_turn"),
        ("Rain é", 3, "length length incomplete max_tokens"),
        ("<think>Hm, well", 11, "length length incomplete max_tokens"),
        ("Rain", 0, "length length completed max_tokens"),
        (THOUGHT_AND_CALLS, 300, "tool_calls stop completed tool_use"),
        (UNFINISHED_CALL, 300, "length stop incomplete max_tokens"),
        (
            '<tool_call>{"name": "weather", "arguments": {"a": 1e999}}</tool_call>',
            300,
            "tool_calls stop completed tool_use",
        ),
    ],
    ids=["text", "nothing", "cut", "cut thought", "no tokens", "calls", "unfinished call", "huge number"],
)
def test_events_come_in_order_and_add_up_to_the_whole(served, puppet, api, script, most, endings):
    body = api.least | {"max_output_tokens" if api is RESPONSES else "max_tokens": most, "tools": api.tools()}
    body |= {
        "logprobs": 2 if api is COMPLETIONS else True,
        "top_logprobs": 2,
        "stream_options": {"include_usage": True},
    }
    puppet.say(script)
    whole = served.http.post(api.path, json=body)
    strictly(api.whole, whole.text)
    served.await_idle()
    puppet.say(script)
    events = events_of(api, served.http.post(api.path, json=body | {"stream": True}))
    assert CHECKS[api](events, whole.json()) == dict(zip(CHECKS, endings.split(), strict=True))[api]


@pytest.mark.parametrize("api", GENERATING, ids=str)
def test_a_failure_has_each_apis_form_streamed_or_not(served, puppet, api):
    puppet.after_step = lambda _, logits: logits.fill(np.nan)
    whole = served.http.post(api.path, json=api.least)
    assert whole.status_code == 500 and "NaN" in error_of(api, whole).message
    last = events_of(api, served.http.post(api.path, json=api.least | {"stream": True}))[-1]
    if api is RESPONSES:
        assert (last["type"], last["response"]["status"]) == ("response.failed", "failed")
    else:
        assert last == whole.json()


@pytest.mark.parametrize("api", APIS, ids=str)
def test_refusals_at_the_door_have_each_apis_form(served, api):
    refusals = {
        400: served.http.post(api.path, content=b"{"),
        403: served.http.post(api.path, json=api.least, headers={"Origin": "null"}),
        404: served.http.post(f"{api.path}/other"),
        405: served.http.get(api.path),
        413: served.http.post(api.path, content=bytes(1 << 17)),
    }
    for status, response in refusals.items():
        assert response.status_code == status and error_of(api, response).message


def test_models_suit_both_clients(served):
    page = served.http.get("/v1/models").json()
    [card] = page["data"]
    assert (page["object"], page["has_more"], page["first_id"], page["last_id"]) == ("list", False, "tiny", "tiny")
    assert served.http.get("/v1/models/tiny").json() == card
    kinds = openai.types.Model, anthropic.types.ModelInfo
    for kind, other in (kinds, kinds[::-1]):
        strictly(kind, json.dumps(card), [*other.model_fields, "max_model_len"])
    for api, headers in ((CHAT, {}), (MESSAGES, {"anthropic-version": "2023-06-01"})):
        assert "only the model tiny" in error_of(api, served.http.get("/v1/models/other", headers=headers)).message


@pytest.mark.parametrize(
    ("api", "field", "nothing"),
    [(MESSAGES, "system", {"max_tokens": 0}), (RESPONSES, "instructions", {"prompt_cache_options": {"prewarm": True}})],
    ids=["messages", "responses"],
)
def test_asking_for_no_tokens_warms_the_cache(served, model, api, field, nothing):
    body = api.least | {field: f"Warm {api}. " * 30}
    assert served.http.post(api.path, json=body | nothing).json()["usage"]["output_tokens"] == 0
    before = model.statistics().cached_tokens
    served.http.post(api.path, json=body)
    assert model.statistics().cached_tokens - before >= 384
