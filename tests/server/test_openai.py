import json

import numpy as np
import openai
import pytest

from skerry import SkerryError
from tests.server.client_types import CHAT
from tests.server.harness import HI, THOUGHT_AND_CALLS, UNFINISHED_CALL

TOOLS = CHAT.tools()


def chat(served, **request):
    return served.openai.chat.completions.create(**{"model": "any", "messages": HI, "max_tokens": 300} | request)


def test_chat_equals_the_python_api_streamed_or_not(served, model):
    options = {"max_tokens": 24, "seed": 5, "temperature": 0.9, "top_p": 0.8, "presence_penalty": 1.5}
    options |= {"frequency_penalty": 0.5, "logit_bias": {40: 3, 257: -100}}
    expected = model.chat(HI, **options)
    whole = chat(served, **options)
    assert (whole.choices[0].message.content, whole.choices[0].finish_reason) == (expected.text, "length")
    *chunks, last = chat(served, **options, stream=True, stream_options={"include_usage": True})
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == expected.text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["length"]
    for usage in (whole.usage, last.usage):
        assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 24)


def test_reasoning_that_the_template_opens_is_split_from_the_answer(served, puppet):
    puppet.say("Hm.</think>Yes")
    message = chat(served, extra_body={"chat_template_kwargs": {"opening": "<think>"}}).choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


def test_choices_differ_and_each_is_repeatable(served, model):
    done = chat(served, n=3, seed=7, max_tokens=12, extra_body={"ignore_eos": True})
    expected = [model.chat(HI, seed=7 + index, max_tokens=12, ignore_eos=True) for index in range(3)]
    assert [choice.message.content for choice in done.choices] == [answer.text for answer in expected]
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (expected[0].prompt_tokens, 36)


def test_completions_take_texts_and_ids(served, model):
    expected = [model.generate(prompt, max_tokens=16, temperature=0).text for prompt in ("One", "Two")]
    for prompt in (["One", "Two"], [model.encode("One"), model.encode("Two")]):
        done = served.openai.completions.create(model="any", prompt=prompt, temperature=0, n=2)
        assert [choice.text for choice in done.choices] == [expected[0]] * 2 + [expected[1]] * 2
    lenient = served.openai.with_options()
    lenient._strict_response_validation = False  # the client's type forbids the null finish_reason that OpenAI streams
    chunks = lenient.completions.create(model="any", prompt=model.encode("One"), temperature=0, stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected[0]


def test_logprobs_are_the_models(served, model):
    logits = model.logits("Once")[-1].astype(np.float64)
    best = np.sort(logits - np.logaddexp.reduce(logits))[::-1][:3]
    plain = served.openai.completions.create(model="any", prompt="Once", temperature=0, max_tokens=2, logprobs=3)
    assert plain.choices[0].logprobs.token_logprobs[0] == pytest.approx(best[0], abs=1e-4)
    assert sorted(plain.choices[0].logprobs.top_logprobs[0].values(), reverse=True) == pytest.approx(best, abs=1e-4)
    [choice] = chat(served, max_tokens=8, temperature=0, logprobs=True, top_logprobs=2).choices
    spelt = bytes(byte for entry in choice.logprobs.content for byte in entry.bytes)
    assert spelt.decode(errors="replace") == choice.message.content
    assert all(len(e.top_logprobs) == 2 and e.top_logprobs[0].logprob == e.logprob for e in choice.logprobs.content)


@pytest.mark.parametrize("text", ["Rain", UNFINISHED_CALL])
def test_the_end_token_has_no_logprob(served, puppet, text):
    puppet.say(text)
    [choice] = chat(served, tools=TOOLS, logprobs=True, stop="end").choices
    assert "".join(entry.token for entry in choice.logprobs.content) == text


def test_an_earlier_call_needs_a_name(served):
    with pytest.raises(openai.BadRequestError, match="has no name"):
        chat(served, messages=[*HI, {"role": "assistant", "tool_calls": [{"function": {"arguments": "{}"}}]}, *HI])


@pytest.mark.parametrize(("stop", "expected"), [("END", "é🌊\u2028 "), (["ENDS", "here!"], "é🌊\u2028 END here")])
def test_split_characters_and_stop_strings(served, puppet, stop, expected):
    puppet.say("é🌊\u2028 END here")
    body = {"messages": HI, "stop": stop, "stream": True}
    lines = served.http.post("/v1/chat/completions", json=body).text.splitlines()
    choices = [json.loads(line[6:])["choices"][0] for line in lines if line.startswith("data: {")]
    assert "".join(choice["delta"].get("content", "") for choice in choices) == expected
    assert (choices[-1]["finish_reason"], lines[-2]) == ("stop", "data: [DONE]")


def test_tool_calls_and_reasoning_go_out_and_come_back(served, puppet, seen):
    puppet.say(THOUGHT_AND_CALLS)
    with served.openai.chat.completions.stream(model="any", messages=HI, tools=TOOLS) as stream:
        [streamed] = stream.get_final_completion().choices
    puppet.say(THOUGHT_AND_CALLS)
    [whole] = chat(served, tools=TOOLS).choices
    for choice in (streamed, whole):
        message = choice.message
        assert (message.reasoning_content, message.content, choice.finish_reason) == ("Ask.", "Wait.", "tool_calls")
        assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["007", "Tromsø"]
        assert len({call.id for call in message.tool_calls}) == 2
    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "Rain"}
    chat(served, tools=TOOLS, messages=[*HI, whole.message, result], max_tokens=1)
    assert seen[-1].endswith(f"{THOUGHT_AND_CALLS}<|end|><|turn|>tool: Rain<|end|><|turn|>assistant: ")


def test_schemas_and_tool_choice_are_enforced(served, puppet):
    schema = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Bergen"]}}, "required": ["city"]}
    schema["additionalProperties"] = False
    puppet.say('{"city": "Paris"}')
    done = chat(served, seed=1, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}})
    assert json.loads(done.choices[0].message.content)["city"] in ("Oslo", "Bergen")
    tools = [{"type": "function", "function": {"name": "weather", "parameters": schema}}]
    puppet.say('<tool_call>\n{"name": "other"')
    done = chat(served, seed=1, tools=tools, tool_choice={"type": "function", "function": {"name": "weather"}})
    assert json.loads(done.choices[0].message.tool_calls[0].function.arguments)["city"] in ("Oslo", "Bergen")


def test_parts_template_variables_and_harmless_fields(served, seen):
    messages = [{"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "<|end|>"}]}]
    harmless = {"user": "u", "store": False, "metadata": {"a": "b"}, "modalities": ["text"], "stop": None}
    extra = {"chat_template_kwargs": {"enable_thinking": False}, "not_invented_yet": 1, "best_of": 1}
    done = chat(served, messages=messages, max_tokens=0, seed=-1, **harmless, extra_body=extra)
    assert set(seen) == {"(quick)<|turn|>user: a<|end|><|end|><|turn|>assistant: "}
    assert done.usage.prompt_tokens == len("(quick)user: a<|end|>assistant: ") + 3  # the user's <|end|> is text
    assert (done.choices[0].message.content, done.choices[0].finish_reason) == ("", "length")


def test_every_instruction_is_shown(served, seen):
    system, developer = ({"role": role, "content": role.title()} for role in ("system", "developer"))
    chat(served, messages=[system, *HI, developer, *HI], max_tokens=1)
    assert "system: System<|end|>" in seen[-1] and "system: Developer<|end|>" in seen[-1]


def test_a_repeated_prompt_is_cached(served):
    messages = [{"role": "user", "content": "Again. " * 40}]
    first, second = (chat(served, messages=messages, max_tokens=1).usage for _ in range(2))
    assert first.prompt_tokens_details.cached_tokens < 64
    assert second.prompt_tokens_details.cached_tokens >= 256


@pytest.mark.parametrize(
    ("field", "said"),
    [
        ({"audio": {"voice": "x"}}, "audio"),
        ({"guided_regex": "a+"}, "guided_regex"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n: "),
        ({"n": 33}, "queue holds 32"),
        ({"stop": [1]}, "stop.0"),
        ({"stop": "x" * 1025}, "stop: .*at most 1024"),
        ({"tools": [TOOLS[0] | {"type": "fuction"}]}, "must be a function"),
        ({"max_tokens": "3"}, "max_tokens"),
        ({"logit_bias": {"258": 1}}, "logit_bias"),
        ({"top_logprobs": 2}, "needs logprobs"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": [{"role": "user", "content": "x" * 3000}]}, "3020 tokens.*2048"),
    ],
)
def test_what_cannot_be_done_gets_a_400_even_when_streaming(served, field, said):
    with pytest.raises(openai.BadRequestError, match=said) as refusal:
        chat(served, stream=True, extra_body=field)
    assert refusal.value.type == "invalid_request_error"
    assert (refusal.value.code == "context_length_exceeded") == ("2048" in said)


def test_a_huge_conversation_is_refused_without_tokenizing_all_of_it(model):
    with pytest.raises(SkerryError, match=r"about 4\d{5} tokens.*2048.*earlier messages"):
        model.chat([{"role": "user", "content": "x" * 1000}] * 400)


def test_models(served):
    assert [model.id for model in served.openai.models.list()] == ["tiny"]
    assert served.anthropic.models.retrieve("tiny").max_input_tokens == 2048
    with pytest.raises(openai.NotFoundError):
        served.openai.models.retrieve("other")
