"""Clients that leave or stop reading, slow steps, and an engine that fails."""

import asyncio
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import numpy as np
import openai
import pytest

from benchmarks.serving import greedy, load_round, prompts_for
from skerry.server.jobs import Job
from skerry.server.limits import Limits
from tests.server.client_types import GENERATING
from tests.server.harness import HI, Served
from tests.waiting import PATIENCE, until

CHAT = "/v1/chat/completions"
CLIENT_WAIT = 1.5  # seconds, which a client that behaves must stay within even on a busy machine


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_stops_within_a_step_and_the_retry_is_cached(served, model, puppet, stream):
    body = {"prompt": f"{stream} " * 300, "stream": stream, **greedy(200)}
    served.await_idle()
    steps = model.statistics().steps
    with puppet.holding() as begun:
        with served.post_and_hold("/v1/completions", body):
            assert begun.wait(PATIENCE)
        until(lambda: not served.service.places.taken)
    served.await_idle()
    assert (model.statistics().steps - steps, model.statistics().held_pages) == (1, 0)
    retry = served.http.post("/v1/completions", json=body | {"stream": False, "max_tokens": 1}).json()
    assert retry["usage"]["prompt_tokens_details"]["cached_tokens"] >= 64


@pytest.mark.parametrize("api", GENERATING, ids=str)
@pytest.mark.parametrize("stream", [False, True])
def test_a_client_may_leave_at_any_moment(served, model, puppet, api, stream, caplog, monkeypatch):
    body = api.least | {"stream": stream, "max_output_tokens": 1900, **greedy(1900)}
    generated = model.statistics().generated_tokens
    puppet.before_step = lambda _: time.sleep(0.002)  # so that no answer can end first
    for cut in (0, 9, -9, None):  # before the request, in its headers, in its body, and at its end
        served.post_and_hold(api.path, body, cut).close()

    opening, left, open_job = threading.Event(), threading.Event(), Job.open
    with monkeypatch.context() as patch:
        patch.setattr(Job, "open", lambda *given: (opening.set(), left.wait(PATIENCE), open_job(*given))[2])
        with served.post_and_hold(api.path, body):
            assert opening.wait(PATIENCE)
        left.set()

    with served.post_and_hold(api.path, body):
        until(lambda: model.statistics().generated_tokens > generated + 5)
    served.check_unharmed()
    assert model.statistics().generated_tokens - generated < 1900 and not caplog.text


@pytest.mark.parametrize(
    ("path", "heartbeat"),
    [(CHAT, ": heartbeat"), ("/v1/messages", "event: ping"), ("/v1/responses", "event: response.in_progress")],
)
def test_a_slow_prompt_gets_headers_and_then_heartbeats(served, puppet, path, heartbeat):
    body = {"messages": HI, "input": "Hi", "stream": True}
    with puppet.holding(), served.http.stream("POST", path, json=body) as response:
        assert response.headers["content-type"].startswith("text/event-stream")
        beats = (line for line in response.iter_lines() if line == heartbeat)
        assert [next(beats) for _ in range(3)] == [heartbeat] * 3
    served.await_idle()


def test_a_slow_answer_that_is_not_streamed_gets_blank_lines(model, puppet):
    with Served(model, Limits(status_wait=0.01, heartbeat=0.01)) as served:
        request = served.http.build_request("POST", CHAT, json={"messages": HI, "max_tokens": 3})
        with puppet.holding():
            response = served.http.send(request, stream=True)
        assert response.read().startswith(b"\n") and response.json()["choices"]
        with puppet.holding():
            puppet.after_step = lambda _, logits: logits.fill(np.nan)
            response = served.http.send(request, stream=True)
        with pytest.raises(httpx.RemoteProtocolError):
            response.read()


def test_slow_tokenizing_holds_nobody_up(served, model, monkeypatch):
    begun, released, chat_streams = threading.Event(), threading.Event(), model.chat_streams
    monkeypatch.setattr(
        model, "chat_streams", lambda *a, **k: (begun.set(), released.wait(PATIENCE), chat_streams(*a, **k))[2]
    )
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(served.http.post, CHAT, json={"messages": HI, "max_tokens": 1})
        assert begun.wait(PATIENCE)
        assert served.http.post("/v1/completions", json={"prompt": "a"}).status_code == 200 and not slow.done()
        released.set()
        assert slow.result().status_code == 200


def test_nan_fails_alone(served, model, puppet):
    poison = model.encode("~")[0]
    expected = model.generate("Fine", **greedy(40)).text

    def spoil(chunks, logits):
        for row, chunk in enumerate(chunk for chunk in chunks if chunk.outputs):
            if len(chunk.tokens) > 1 and chunk.tokens[-1] == poison:
                logits[row] = np.nan

    served.await_idle()
    puppet.after_step = spoil
    with ThreadPoolExecutor() as pool:
        with puppet.holding():
            fine = pool.submit(served.http.post, "/v1/completions", json={"prompt": "Fine", **greedy(40)})
            whole = pool.submit(served.http.post, "/v1/completions", json={"prompt": "Bad~"})
            streamed = served.openai.completions.create(model="any", prompt="Bad~", stream=True)
            until(lambda: served.service.places.taken == 3)
        with pytest.raises(openai.APIError, match="NaN"):
            list(streamed)
        assert whole.result().status_code == 500
        assert fine.result().json()["choices"][0]["text"] == expected
    assert served.http.get("/health").status_code == 200


def test_a_client_that_stops_reading_or_sending_is_dropped_alone(model):
    with Served(model, Limits(client_wait=CLIENT_WAIT)) as served:
        served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        body = {"messages": HI, "stream": True, "n": 8, "logprobs": True, "top_logprobs": 20, **greedy(2000)}
        with served.post_and_hold(CHAT, body):
            assert served.http.post(CHAT, json={"messages": HI, "max_tokens": 9}).status_code == 200
            until(lambda: 'total{end="disconnected"} 1' in served.http.get("/metrics").text)
        with socket.create_connection(served.address, PATIENCE) as connection:
            connection.sendall(b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: 9\r\n\r\n{")
            assert connection.recv(12) == b"HTTP/1.1 408"


def test_a_client_that_reads_slowly_gets_all_of_its_answer(model):
    with Served(model, Limits(client_wait=CLIENT_WAIT)) as served:
        served.listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        body = {"messages": HI, "logprobs": True, "top_logprobs": 20, **greedy(120)}
        with served.post_and_hold(CHAT, body) as connection:
            answer = b""
            while not answer.endswith(b"}}}"):  # twice the limit, in reads of 4 KiB
                part = connection.recv(4096)
                assert part
                answer += part
                time.sleep(CLIENT_WAIT / 15)
    assert len(answer) > 30 * 4096


def test_stopping_lets_running_answers_finish_and_waits_for_no_idle_client(model, puppet):
    with Served(model, Limits()) as served, ThreadPoolExecutor() as pool, served.post_and_hold(CHAT, {}, 9) as idle:
        with puppet.holding():
            bodies = [{"messages": HI, "stream": stream, **greedy(9)} for stream in (False, True)]
            whole, streamed = (pool.submit(served.http.post, CHAT, json=body) for body in bodies)
            until(lambda: served.service.places.taken == 2)
            served.server.should_exit = True
            assert idle.recv(1) == b""
        assert whole.result().json()["usage"]["completion_tokens"] == 9
        assert streamed.result().text.endswith("data: [DONE]\n\n")
    assert model.statistics().held_pages == 0


def test_ten_times_the_queue_get_an_answer_or_a_429(model, puppet):
    with Served(model, Limits(queue=8)) as served, ExitStack() as stack:
        with puppet.holding():
            body = {"messages": HI, "max_tokens": 2}
            clients = [stack.enter_context(served.post_and_hold(CHAT, body)) for _ in range(80)]
            until(lambda: 'status="429"} 72' in served.http.get("/metrics").text)
        assert Counter(client.recv(12)[-3:] for client in clients) == {b"200": 8, b"429": 72}
        served.check_unharmed()


def test_unfinished_headers_are_dropped_and_a_slow_answer_is_not(model, puppet):
    half = b"GET /health HTTP/1.1\r\nHost: localhost\r\n"
    with Served(model, Limits(client_wait=CLIENT_WAIT)) as served, ExitStack() as stack:
        with puppet.holding() as begun:
            slow = stack.enter_context(served.post_and_hold(CHAT, {"messages": HI, "max_tokens": 1}))
            assert begun.wait(PATIENCE)
            silent, first, second = (
                stack.enter_context(socket.create_connection(served.address, PATIENCE)) for _ in "abc"
            )
            first.sendall(half)
            second.sendall(half + b"\r\n")
            while not second.recv(4096).endswith(b"}"):
                pass
            second.sendall(half)
            assert [connection.recv(1) for connection in (silent, first, second)] == [b""] * 3
        assert slow.recv(12) == b"HTTP/1.1 200"


def spin(seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        np.sort(np.arange(10**5))


def test_a_long_step_that_computes_is_no_stall(model, puppet):
    puppet.before_step = lambda _: spin(0.9)
    with Served(model, Limits(idle_step=0.3)) as served:
        assert served.http.post(CHAT, json={"messages": HI, "max_tokens": 1}).status_code == 200


@pytest.mark.parametrize(
    ("limits", "step", "said"),
    [
        ({}, lambda _: 1 / 0, "died with ZeroDivisionError"),
        ({"idle_step": 0.2}, lambda released: released.wait(PATIENCE), "stalled"),
        (
            {"idle_step": 1, "busy_step": 0.1},
            lambda released: [spin(0.01) for _ in iter(released.is_set, True)],
            "stalled",
        ),
    ],
)
def test_a_failed_engine_fails_requests_and_health_and_ends_the_server(model, puppet, limits, step, said):
    released = threading.Event()
    puppet.before_step = lambda _: step(released)
    with Served(model, Limits(**limits, last_words=CLIENT_WAIT)) as served:
        try:
            for response in (served.http.post(CHAT, json={"messages": HI}), served.http.get("/health")):
                assert response.status_code == 503 and said in response.json()["error"]["message"]
            until(lambda: not served.thread.is_alive())
        finally:
            released.set()
            served.service.pump._thread.join(PATIENCE)


def test_many_clients_of_which_a_third_leave(model):
    prompts = prompts_for(24, shared_sentences=1)
    expected = [done.text for done in model.generate_batch(prompts, **greedy(48))]
    assert len(set(expected)) > 12  # or a mix-up could pass
    with Served(model, Limits()) as fresh:
        faults, metrics = asyncio.run(load_round(fresh.url, prompts, expected, 48, seed=0))
    assert not faults
    assert metrics["skerry_pages", "free"] + metrics["skerry_pages", "cached"] == model.cache_tokens // 64
    assert metrics["skerry_responses_total", "/v1/completions", "200"] == 24
