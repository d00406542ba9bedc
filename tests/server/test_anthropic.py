import json

import anthropic
import pytest

from tests.server.client_types import MESSAGES
from tests.server.harness import HI, THOUGHT_AND_CALLS, UNFINISHED_CALL

TOOLS = MESSAGES.tools()


def both_ways(served, puppet, script, **fields):
    request = {"model": "any", "max_tokens": 300, "messages": HI} | fields
    puppet.say(script)
    with served.anthropic.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    puppet.say(script)
    return streamed, served.anthropic.messages.create(**request)


def test_text_and_counts_equal_the_python_api(served, model):
    expected = model.chat([{"role": "system", "content": "Be brief"}, *HI], max_tokens=9, temperature=0)
    request = {"model": "any", "system": "Be brief", "messages": HI}
    message = served.anthropic.messages.create(**request, max_tokens=9, extra_body={"temperature": 0})
    assert (message.content[0].text, message.stop_reason) == (expected.text, "max_tokens")
    assert message.usage.input_tokens + message.usage.cache_read_input_tokens == expected.prompt_tokens
    assert served.anthropic.messages.count_tokens(**request).input_tokens == expected.prompt_tokens
    too_long = [{"role": "user", "content": "x" * 3000}]
    assert served.anthropic.messages.count_tokens(model="any", messages=too_long).input_tokens == 3020


@pytest.mark.parametrize(
    ("stops", "text", "reason", "stop"),
    [
        (["x", "o é", "é"], "one, tw", "stop_sequence", "o é"),
        (["é!"], "one, two é", "end_turn", None),
        (["end"], "one, two é", "end_turn", None),  # the end token is spelt <|end|>
    ],
)
def test_the_stop_sequence_is_named(served, puppet, stops, text, reason, stop):
    for message in both_ways(served, puppet, "one, two é", stop_sequences=stops):
        assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (text, reason, stop)


def test_only_a_full_context_is_reported_as_one(served, puppet):
    for message in both_ways(served, puppet, UNFINISHED_CALL, tools=TOOLS):
        assert (message.content[0].type, message.stop_reason) == ("tool_use", "max_tokens")
    for message in both_ways(served, puppet, "0123456789", messages=[{"role": "user", "content": "x" * 2025}]):
        assert (message.content[0].text, message.stop_reason) == ("012", "model_context_window_exceeded")


def test_tools_that_are_not_shown_are_not_counted(served):
    request = {"model": "any", "messages": HI, "tools": TOOLS, "tool_choice": {"type": "none"}}
    used = served.anthropic.messages.create(**request, max_tokens=1).usage
    counted = served.anthropic.messages.count_tokens(**request)
    assert counted.input_tokens == used.input_tokens + used.cache_read_input_tokens


def test_blocks_go_out_and_come_back(served, puppet, seen):
    for message in both_ways(served, puppet, THOUGHT_AND_CALLS, tools=TOOLS):
        thought, text, *calls = message.content
        assert (thought.thinking, text.text, message.stop_reason) == ("Ask.", "Wait.", "tool_use")
        assert message.usage.output_tokens_details.thinking_tokens == len("Ask.")
        assert [call.input for call in calls] == [{"city": "007"}, {"city": "Tromsø"}]
    result = {"type": "tool_result", "tool_use_id": calls[0].id, "content": [{"type": "text", "text": "Rain"}]}
    answer = {"role": "user", "content": [result, {"type": "text", "text": "So?"}]}
    history = [*HI, {"role": "assistant", "content": message.content}, answer]
    served.anthropic.messages.create(model="any", messages=history, tools=TOOLS, max_tokens=1)
    assert f"{THOUGHT_AND_CALLS}<|end|><|turn|>tool: Rain<|end|><|turn|>user: So?<|end|>" in seen[-1]


def test_messages_in_a_row_from_one_role_are_one_turn(served, seen):
    said = [("user", "a"), ("user", "b"), ("assistant", "c"), ("assistant", "d"), ("user", "e")]
    messages = [{"role": role, "content": text} for role, text in said]
    served.anthropic.messages.create(model="any", max_tokens=1, messages=messages)
    assert seen[-1].startswith("<|turn|>user: a\nb<|end|><|turn|>assistant: c\nd<|end|><|turn|>user: e<|end|>")


def test_a_system_message_for_one_turn_is_gone_in_the_next(served, seen):
    messages = [*HI, {"role": "system", "content": "Just now", "clear_at": "next_user_message"}]
    for later in ([], [{"role": "assistant", "content": "Yes"}, *HI]):
        served.anthropic.beta.messages.create(model="any", max_tokens=1, messages=messages + later)
    assert ["Just now" in prompt for prompt in seen] == [True, False]


def test_requests_such_as_claude_code_sends_share_their_prefix(served, seen):
    for stamp in ("a5145", "ef01a"):
        message = served.anthropic.beta.messages.create(
            model="any",
            max_tokens=1,
            system=[
                {"type": "text", "text": f"x-anthropic-billing-header: cc_version=2.1; cch={stamp};"},
                {"type": "text", "text": "You write code.", "cache_control": {"type": "ephemeral"}},
            ],
            messages=HI,
            tools=[*TOOLS, {"type": "web_search_20250305", "name": "web_search"}],
            metadata={"user_id": "u"},
            thinking={"type": "disabled"},
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            betas=["context-management-2025-06-27"],
        )
    assert seen[0] == seen[1] and "(quick)<|turn|>system: You write code." in seen[0] and "web_search" not in seen[0]
    assert message.usage.cache_read_input_tokens >= 128


def test_output_format_is_enforced(served, puppet):
    puppet.say('"maybe"')
    config = {"format": {"type": "json_schema", "schema": {"enum": ["yes", "no"]}}}
    request = {"model": "any", "max_tokens": 300, "messages": HI, "extra_body": {"temperature": 0}}
    assert json.loads(served.anthropic.messages.create(**request, output_config=config).content[0].text) in (
        "yes",
        "no",
    )


@pytest.mark.parametrize(
    ("messages", "said"),
    [
        ([{"role": "user", "content": "x" * 3000}], "prompt is too long.*3020 tokens.*2048"),
        ([*HI, {"role": "assistant", "content": "Well,"}], "Continuing"),
        ([{"role": "user", "content": [{"type": "image", "source": {}}]}], "image"),
        ([{"role": "robot", "content": "Hi"}], "messages.0.role"),
    ],
)
def test_errors_have_anthropics_shape(served, messages, said):
    with pytest.raises(anthropic.BadRequestError, match=said) as refusal:
        served.anthropic.messages.create(model="any", max_tokens=1, messages=messages)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", "invalid_request_error")
