"""A real server on a thread of the tests' own process, and a way to steer the tiny model behind it."""

import json
import socket
import threading
from collections import deque
from contextlib import contextmanager

import anthropic
import httpx
import numpy as np
import openai

from skerry.server.address import listen, url_of
from skerry.server.app import Service
from skerry.server.running import Server
from tests.api.tiny_chat import END
from tests.waiting import PATIENCE, until

HI = [{"role": "user", "content": "Hi"}]
WEATHER = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
THOUGHT_AND_CALLS = (
    '<think>Ask.</think>Wait.<tool_call>{"name": "weather", "arguments": {"city": "007"}}</tool_call>'
    '<tool_call>{"name": "weather", "arguments": {"city": "Tromsø"}}</tool_call>'
)
UNFINISHED_CALL = '<tool_call>{"name": "weather", "arguments": {"city": "' + "o" * 80
TEMPLATE = """\
{% if tools %}<|turn|>tools: {{ tools | tojson }}
Call as <tool_call>{"name": ..., "arguments": ...}</tool_call><|end|>{% endif %}
{%- if enable_thinking is false %}(quick){% endif %}
{%- for m in messages %}<|turn|>{{ m.role }}: {% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>\
{% endif %}{{ m.content }}{% for c in m.tool_calls or [] %}<tool_call>{"name": "{{ c.function.name }}", "arguments": \
{{ c.function.arguments | tojson }}}</tool_call>{% endfor %}<|end|>{% endfor %}
{%- if add_generation_prompt %}<|turn|>assistant: {{ opening }}{% endif %}"""


class Puppet:
    """Stands between the engine and its executor. Left alone, it changes nothing."""

    def __init__(self, model):
        self._model, self._executor = model, model._engine.check_open()
        self._run, self._executor.run = self._executor.run, self.run
        self._script = deque()
        self.before_step = self.after_step = lambda *_: None

    def say(self, text):
        """Makes this the next answer."""
        self._script = deque([*self._model.tokenizer.encode_shielded(text), END])

    def run(self, chunks):
        self.before_step(chunks)
        logits = np.array(self._run(chunks))
        if self._script and len(logits):
            draft = chunks[0].tokens[len(chunks[0].tokens) - chunks[0].drafted :]
            for row, guess in zip(logits, [*draft, None], strict=False):
                token = self._script.popleft()
                row[token] = 1000
                if token != guess or not self._script:
                    break
        self.after_step(chunks, logits)
        return logits

    @contextmanager
    def holding(self):
        """No step ends inside the block. Yields an event that is set when one has begun."""
        begun, released = threading.Event(), threading.Event()
        self.before_step = lambda _: (begun.set(), released.wait(PATIENCE))
        try:
            yield begun
        finally:
            released.set()

    def leave(self):
        self._executor.run = self._run


class Served:
    def __init__(self, model, limits, key=None, **defaults):
        self.listener = listen("127.0.0.1", 0, key)
        self.service, self.url = Service(model, "tiny", defaults, limits), url_of(self.listener)
        self.address = self.listener.getsockname()
        self.server = Server(self.service, self.listener, key)
        self.thread = threading.Thread(target=self.server.run, daemon=True)
        # Strict validation holds each body and event to the client's own types.
        strict = {
            "api_key": key or "unused",
            "max_retries": 0,
            "timeout": PATIENCE,
            "_strict_response_validation": True,
        }
        direct = {"trust_env": False, "verify": False}  # no proxy, and no time spent loading certificates
        self.http = httpx.Client(base_url=self.url, timeout=PATIENCE, **direct)
        self.openai = openai.OpenAI(
            base_url=f"{self.url}/v1", http_client=openai.DefaultHttpxClient(**direct), **strict
        )
        self.anthropic = anthropic.Anthropic(
            base_url=self.url, http_client=anthropic.DefaultHttpxClient(**direct), **strict
        )

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        for client in (self.http, self.openai, self.anthropic):
            client.close()
        self.server.should_exit = True
        self.thread.join(PATIENCE)
        assert not self.thread.is_alive()

    def post_and_hold(self, path, body, cut=None):
        """A connection that has sent its request, or its bytes up to `cut`, and reads only when the test does."""
        connection, data = socket.socket(), json.dumps(body).encode()
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
        connection.settimeout(PATIENCE)
        connection.connect(self.address)
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
        connection.sendall((head.encode() + data)[:cut])
        return connection

    def await_idle(self):
        until(lambda: not self.service.places.taken and self.service.pump.step_began is None)

    def check_unharmed(self):
        """It still answers, and then holds nothing."""
        assert self.http.post("/v1/completions", json={"prompt": "Hi", "max_tokens": 1}).status_code == 200
        self.await_idle()
        now = self.service.model.statistics()
        assert (now.held_pages, now.running, now.waiting) == (0, 0, 0)
