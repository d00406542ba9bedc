import codecs
import json
import socket

import anthropic
import openai
import pytest

from skerry import SkerryError
from skerry.server.access import Access
from skerry.server.address import listen
from skerry.server.limits import Limits
from tests.server.harness import HI, Served
from tests.waiting import PATIENCE, until

CHAT = "/v1/chat/completions"
SHORT = {"messages": HI, "max_tokens": 1}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1"])
def test_other_addresses_need_a_key(host, monkeypatch):
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("it tried to bind"))
    with pytest.raises(SkerryError, match="--api-key"):
        listen(host, 0, None)
    with pytest.raises(SkerryError, match="API key must"):
        listen(host, 0, "")


def test_a_port_in_use_is_named(served):
    with pytest.raises(SkerryError, match=f"port {served.address[1]}.*--port"):
        listen(*served.address, None)


@pytest.mark.parametrize(
    ("header", "value", "status"),
    [
        ("Host", "localhost:{port}", 200),
        ("Host", "[::1]:{port}", 200),
        ("Host", "site.example:{port}", 403),
        ("Host", "127.0.0.1.site.example", 403),
        ("Origin", "http://localhost:{port}", 200),
        ("Origin", "http://localhost:1", 403),
        ("Origin", "http://site.example:{port}", 403),
        ("Origin", "null", 403),
    ],
)
def test_foreign_hosts_and_origins(served, header, value, status):
    response = served.http.post(CHAT, json=SHORT, headers={header: value.format(port=served.address[1])})
    assert response.status_code == status


def test_elsewhere_the_key_alone_decides():
    access = Access(loopback=False, api_key="k")
    access.check(CHAT, {"host": "gpu.example", "authorization": "bearer k"})
    with pytest.raises(SkerryError, match="API key"):
        access.check(CHAT, {"host": "localhost"})


def test_the_key_and_the_servers_defaults(model):
    with Served(model, Limits(), "s3cret", max_tokens=5, temperature=0) as served:
        expected = model.chat(HI, max_tokens=5, temperature=0).text
        assert served.openai.chat.completions.create(model="any", messages=HI).choices[0].message.content == expected
        assert served.anthropic.messages.create(model="any", messages=HI, max_tokens=2).usage.output_tokens == 2
        with pytest.raises(openai.AuthenticationError):
            served.openai.with_options(api_key="s3cre").models.list()
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            served.anthropic.with_options(api_key="other").messages.count_tokens(model="any", messages=HI)
        paths = ("/", "/health", "/metrics", "/experts", "/v1/models")
        odd = {"x-api-key": "é".encode()}
        assert [served.http.get(path, headers=odd).status_code for path in paths] == [200, 200, 401, 401, 401]


def test_large_bodies_with_or_without_a_length(served):
    body = json.dumps(SHORT).encode().ljust(1 << 16)
    assert served.http.post(CHAT, content=body).status_code == 200
    assert served.http.post(CHAT, content=body + b" ").json()["error"]["code"] == "body_too_large"
    chunked = served.http.post("/v1/messages", content=iter([body, b" "]))
    assert (chunked.status_code, chunked.json()["error"]["type"]) == (413, "request_too_large")


@pytest.mark.parametrize(
    "body", [b"", b"[]", b"{", b"\xff", b"[" * 9999, b'{"top_p": NaN}', b'{"messages": "\\ud800"}']
)
def test_bodies_that_are_not_json_objects(served, body):
    response = served.http.post(CHAT, content=body)
    assert (response.status_code, set(response.json()["error"])) == (400, {"message", "type", "param", "code"})


def test_a_byte_order_mark_and_unknown_routes(served):
    assert served.http.post(CHAT, content=codecs.BOM_UTF8 + json.dumps(SHORT).encode()).status_code == 200
    for path, status in (("/docs", 404), (CHAT, 405)):
        response = served.http.get(path)
        assert response.status_code == status and path in response.json()["error"]["message"]
    assert "ends in /v1" in served.http.post("/chat/completions").json()["error"]["message"]


def test_a_full_queue(served, puppet):
    served.await_idle()
    with puppet.holding() as begun, served.post_and_hold(CHAT, SHORT | {"n": 32}):
        assert begun.wait(PATIENCE)
        with pytest.raises(openai.RateLimitError) as refusal:
            served.openai.chat.completions.create(model="any", **SHORT)
        assert refusal.value.response.headers["retry-after"] == "1"
        assert served.http.get("/health").status_code == 200
    until(lambda: served.http.post(CHAT, json=SHORT).status_code == 200)


def test_a_fault_is_logged_without_the_prompt(served, model, monkeypatch, caplog, capfd):
    def broken(messages, *_, **__):
        raise KeyError(messages[0]["content"])

    secret = "my " + "secret"
    monkeypatch.setattr(model, "chat_streams", broken)
    assert served.http.post(CHAT, json={"messages": secret}).status_code == 400
    response = served.http.post(CHAT, json={"messages": [{"role": "user", "content": secret}]})
    assert (response.status_code, response.json()["error"]["type"]) == (500, "server_error")
    assert "KeyError" in caplog.text and "in broken" in caplog.text
    assert secret not in caplog.text + "".join(capfd.readouterr())


def test_nothing_that_a_client_sends_reaches_the_log_the_metrics_or_a_header(model, caplog, capfd):
    with Served(model, Limits(), "private") as served:
        headers = {"Authorization": "Bearer private", "User-Agent": "private"}
        body = {"model": "private", "messages": [{"role": "user", "content": "private"}], "max_tokens": 1}
        responses = [
            served.http.post(f"{CHAT}?key=private", json=body, headers=headers),
            served.http.post(CHAT, json=body | {"tool_choice": "private"}, headers=headers),
            served.http.post(CHAT, json=body, headers={"Authorization": "Bearer private2"}),
            served.http.get("/private%0d%0aPrivate:%20<b>", headers=headers),
            served.http.get("/v1/models/private", headers=headers),
            served.http.get("/metrics/?private", headers=headers),
        ]
        metrics = served.http.get("/metrics", headers=headers).text
    assert [response.status_code for response in responses] == [200, 400, 401, 404, 404, 404]
    assert {response.headers["content-type"] for response in responses} == {"application/json"}
    logged = [record.getMessage() for record in caplog.records]
    assert "private" not in str([metrics, logged, capfd.readouterr(), *(each.headers for each in responses)]).lower()
