"""The routes."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from skerry.api.answering.options import GenerationOptions
from skerry.api.model import Model
from skerry.server.access import Access, Gate
from skerry.server.anthropic.requests import MessageBody
from skerry.server.bodies import Body
from skerry.server.connections import read_body
from skerry.server.errors import Failure
from skerry.server.jobs import Job
from skerry.server.limits import Limits
from skerry.server.metrics import Metrics
from skerry.server.openai.requests import ChatBody, CompletionBody
from skerry.server.openai.response_requests import ResponseBody
from skerry.server.page import page
from skerry.server.places import Places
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
        routes = [
            Route("/v1/chat/completions", _Generating(self, ChatBody), methods=["POST"]),
            Route("/v1/completions", _Generating(self, CompletionBody), methods=["POST"]),
            Route("/v1/responses", _Generating(self, ResponseBody), methods=["POST"]),
            Route("/v1/messages", _Generating(self, MessageBody), methods=["POST"]),
            Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._one_model),
            Route("/health", partial(self._health, access.api_key is None)),
            Route("/metrics", self._metrics),
            Route("/experts", self._experts),
            Route("/", page),
        ]
        gate = Middleware(Gate, access, self.metrics, frozenset(route.path for route in routes))
        app = Starlette(routes=routes, middleware=[gate], exception_handlers={HTTPException: _no_route})
        app.router.redirect_slashes = False  # behind a proxy, it would send clients to the wrong host, or to plain HTTP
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
        paging = {"has_more": False, "first_id": self.name, "last_id": self.name}
        return JSONResponse({"object": "list", "data": [self._card()], **paging})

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
                    else WholeOutlet(send, writer, service.limits, scope)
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
    path = request.scope["path"]
    known = {route.path for route in request.app.routes}
    hint = " OpenAI's clients need a base URL that ends in /v1." if f"/v1{path}" in known else ""
    failure = Failure(error.status_code, f"{error.detail}: {request.method} {path}.{hint}")
    response = failure.response(request.scope)
    response.headers.update(error.headers or {})
    return response
