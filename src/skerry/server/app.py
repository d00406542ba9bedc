"""The routes."""

import asyncio
import base64
import hashlib
import re
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.resources import files
from typing import Any

from fastapi import FastAPI, Request
from fastapi.responses import HTMLResponse, JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.answering.options import GenerationOptions
from skerry.api.model import Model
from skerry.server.anthropic.requests import MessageBody
from skerry.server.bodies import Body
from skerry.server.errors import Failure
from skerry.server.guards import Access, Gate, Places, read_body
from skerry.server.jobs import Job
from skerry.server.limits import Limits
from skerry.server.metrics import Metrics
from skerry.server.openai.requests import ChatBody, CompletionBody
from skerry.server.openai.response_requests import ResponseBody
from skerry.server.pump import Pump, Ticket
from skerry.server.replies import EventOutlet, Reply, WholeOutlet
from skerry.server.writers import Writer

_PREPARERS = 4  # threads that parse, render and tokenize


class Service:
    """One model behind every API."""

    def __init__(self, model: Model, name: str, defaults: GenerationOptions, limits: Limits) -> None:
        self.model, self.name, self.defaults, self.limits = model, name, defaults, limits
        self.pump, self.metrics, self.places = Pump(model), Metrics(model), Places(limits.queue)
        self.preparers = ThreadPoolExecutor(_PREPARERS, "skerry-prepare")
        self.metrics.queue.set_function(lambda: self.places.taken)
        self._created = int(time.time())

    def application(self, access: Access) -> ASGIApp:
        # FastAPI's telemetry would record exceptions' messages, and its docs pages load scripts from elsewhere.
        app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
        app.add_exception_handler(HTTPException, _no_route)
        for path, kind in (
            ("/v1/chat/completions", ChatBody),
            ("/v1/completions", CompletionBody),
            ("/v1/responses", ResponseBody),
            ("/v1/messages", MessageBody),
        ):
            app.router.add_route(path, _Generating(self, kind), ["POST"])  # type: ignore[arg-type]
        app.router.add_route("/v1/messages/count_tokens", self._count_tokens, ["POST"])
        app.router.add_route("/v1/models", self._models)
        app.router.add_route("/v1/models/{name:path}", self._one_model)
        app.router.add_route("/health", partial(self._health, access.api_key is None))
        app.router.add_route("/metrics", self._metrics)
        app.router.add_route("/experts", self._experts)
        app.router.add_route("/", _page)
        app.add_middleware(Gate, access, self.metrics, frozenset(r.path for r in app.routes if isinstance(r, Route)))
        return app

    async def _count_tokens(self, request: Request) -> Response:
        with self.places.take(1):
            raw = await read_body(request, self.limits)
            count = self.preparers.submit(lambda: MessageBody.parse(raw).chat().count_tokens(self.model))
            return JSONResponse({"input_tokens": await asyncio.wrap_future(count)})

    def _card(self) -> dict[str, Any]:
        """With the fields of both OpenAI and Anthropic."""
        return {
            "id": self.name,
            "object": "model",
            "created": self._created,
            "owned_by": "skerry",
            "type": "model",
            "display_name": self.name,
            "lifecycle": "active",
            "created_at": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._created)),
            **dict.fromkeys(("max_model_len", "max_input_tokens"), self.model.context),
        }

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": [self._card()], "has_more": False})

    async def _one_model(self, request: Request) -> Response:
        if request.path_params["name"] != self.name:
            raise Failure(404, f"This server has only the model {self.name}.", "model_not_found")
        return JSONResponse(self._card())

    async def _health(self, may_name_nodes: bool, request: Request) -> Response:
        if self.model.outage and not may_name_nodes:  # it needs no key
            raise Failure(503, "The cluster has lost a node. The server's log says which.", "cluster_unavailable")
        self.pump.check()
        return JSONResponse({"status": "ok"})

    async def _metrics(self, request: Request) -> Response:
        return Response(generate_latest(self.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def _experts(self, request: Request) -> Response:
        counts = self.model.fired_experts()
        layers = [layer.nonzero()[0].tolist() for layer in counts]
        experts = max(map(len, counts), default=0)
        return JSONResponse({"step": self.model.statistics().steps, "experts": experts, "layers": layers})


@dataclass(frozen=True)
class _Generating:
    """An endpoint that sends its own response, and so holds its places in the queue until the last byte."""

    service: Service
    kind: type[Body]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, asked = self.service, time.monotonic()
        service.pump.check()
        with service.places.take(1):
            raw = await read_body(Request(scope, receive), service.limits)
            job, writer, streaming = await asyncio.wrap_future(service.preparers.submit(self._translate, raw))
            with service.places.take(job.answers - 1):
                streams = await asyncio.wrap_future(service.preparers.submit(job.open, service.model))
                writer.follow(service.model, job, streams)
                outlet = (
                    EventOutlet(send, writer, service.limits)
                    if streaming
                    else WholeOutlet(send, writer, service.limits, scope["path"])
                )
                ticket = Ticket(streams, outlet.gathering)
                try:
                    service.pump.submit(ticket)
                    await Reply(ticket, writer, outlet, service.metrics).deliver(receive, asked)
                finally:
                    service.pump.release(ticket)

    def _translate(self, raw: bytes) -> tuple[Job, Writer, bool]:
        body = self.kind.parse(raw)
        job, most = body.job().with_defaults(self.service.defaults), self.service.limits.queue
        if job.answers > most:
            raise Failure(
                400, f"The request asks for {job.answers} answers, and the queue holds {most}. Ask for fewer."
            )
        return job, body.writer(self.service.name), body.stream


async def _no_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    failure = Failure(error.status_code, f"{error.detail}: {request.method} {request.scope['path']}.")
    response = failure.response(request.scope["path"])
    response.headers.update(error.headers or {})
    return response


def _page(request: Request) -> Response:
    """The policy lets the page's own script and style run, and lets it reach this server alone."""
    html = files("skerry.server").joinpath("page.html").read_text("utf-8")
    policy = "default-src 'none'; connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'"
    policy += "; frame-ancestors 'none'; require-trusted-types-for 'script'"
    for tag, code in re.findall(r"<(script|style)>(.*?)</\1>", html, re.DOTALL):
        policy += f"; {tag}-src 'sha256-{base64.b64encode(hashlib.sha256(code.encode()).digest()).decode()}'"
    return HTMLResponse(html, headers={"Content-Security-Policy": policy, "X-Content-Type-Options": "nosniff"})
