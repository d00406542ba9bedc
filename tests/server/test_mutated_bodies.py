"""Valid requests, spoilt at random. Each gets an answer or a 400, and the server is none the worse."""

import codecs
import json
import random

import pytest
from pydantic import ValidationError

from skerry import SkerryError
from tests.server.client_types import APIS, CHAT, COMPLETIONS, MESSAGES, RESPONSES, error_of, variations

ROUNDS = 120
# As they are spelt, since Python's encoder cannot write them all.
NUMBERS = ["0", "-1", "1.5", "-0.0", "1e-320", "1e39", "1e999", "-1e999", "NaN", "Infinity", "9" * 400, "9" * 5000]
NUMBERS += [str(2**bits + step) for bits in (31, 32, 63, 64) for step in (-1, 0)]
TEXTS = ['""', '" "', r'"\ud800"', r'"\u0000"', r'"\ufeff\uffff"', '"<|end|>"', '"{{ 1 // 0 }}"', f'"{"é" * 1500}"']
SHAPES = ["null", "true", "[]", "{}", "[[]]", "[null]", '[{"type": []}]', '{"type": {}}', '{"$ref": "#"}', '{"": 1}']
NESTED = [
    opening * depth + "1" + closing * depth
    for depth in (60, 190, 3000)
    for opening, closing in ("[]", ('{"items":', "}"))
]
EXTENSIONS = {"top_k": 5, "min_p": 0.1, "repetition_penalty": 1.1, "seed": 1, "chat_template_kwargs": {"a": 1}}


def places(value):
    """Every container and key within it."""
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


def spoilt(api, chance):
    choices = variations(api)
    name = chance.choice(sorted({name for name, _ in choices}))
    fields = [chance.choice(choices), chance.choice([choice for choice in choices if choice[0] == name])]
    fields.append(chance.choice([*EXTENSIONS.items(), *[("tools", api.tools(strict=True))] * 3]))
    body = json.loads(json.dumps(api.least | dict(fields) | {"stream": chance.random() < 0.3, "stop": list("aeiou")}))
    container, key = chance.choice(list(places(body)))
    container[key] = "HOLE"
    filling = chance.choice(chance.choice([NUMBERS, TEXTS, SHAPES, SHAPES, NESTED]))
    raw = json.dumps(body).replace('"HOLE"', filling).encode()
    return chance.choices([raw, codecs.BOM_UTF8 + raw, raw[:-9], raw.decode().encode("utf-16")], [20, 2, 1, 1])[0]


@pytest.mark.parametrize("api", APIS, ids=str)
def test_no_body_is_the_servers_fault(served, puppet, api, caplog):
    chance, statuses = random.Random(api.name), set()
    for _ in range(ROUNDS):
        puppet.say("OK")
        raw = spoilt(api, chance)
        response = served.http.post(api.path, content=raw)
        statuses.add(response.status_code)
        if response.status_code != 200:
            assert response.status_code == 400 and error_of(api, response).message, raw
        assert not caplog.text and "server_error" not in response.text and "Infinity" not in response.text, raw
    assert statuses == {200, 400}
    served.check_unharmed()


@pytest.mark.parametrize(
    ("api", "body"),
    [
        (CHAT, {"messages": [0] * 9999, "stop": [0] * 9999, "logit_bias": dict.fromkeys(map(str, range(9999)))}),
        (COMPLETIONS, {"prompt": [None] * 9999}),
        (RESPONSES, {"input": [{"content": [0] * 99}] * 99, "metadata": dict.fromkeys(map(str, range(9999)))}),
        (MESSAGES, {"messages": [{"role": "user", "content": [0] * 99}] * 99, "tools": [0] * 9999}),
    ],
)
def test_a_long_list_of_mistakes_is_refused_at_the_first(api, body):
    with pytest.raises(ValidationError) as refusal:
        api.parse(body)
    assert refusal.value.error_count() < 10


def test_a_body_of_countless_objects_is_refused_unread():
    with pytest.raises(SkerryError, match="over 300000 opening brackets"):
        RESPONSES.parse({"input": [{}] * 300_000})
