"""The server's life: start, drain, and give up when the engine has failed."""

import asyncio
import socket

import uvicorn

from skerry.server.access import Access
from skerry.server.address import is_loopback
from skerry.server.app import Service
from skerry.server.connections import impatient_protocol
from skerry.server.watchdog import watch


class Server(uvicorn.Server):
    """`run` returns when uvicorn's `should_exit` is set, by a signal say, and the running requests have finished."""

    def __init__(self, service: Service, listener: socket.socket, api_key: str | None) -> None:
        self._service, self._listener = service, listener
        config = uvicorn.Config(
            service.application(Access(is_loopback(listener.getsockname()[0]), api_key)),
            http=impatient_protocol(service.limits.client_wait),
            ws="none",
            lifespan="off",
            log_level="critical",  # the gate logs faults, and uvicorn would complain of each answer that is cut short
            access_log=False,  # a query string may hold anything
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, or they race with its closing
        )
        super().__init__(config)

    async def serve(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.pump.start()
        watching = asyncio.create_task(self._exit_on_failure())
        try:
            await super().serve([self._listener])
        finally:
            self._service.preparers.shutdown(wait=False, cancel_futures=True)
            await self._service.pump.stop()
            watching.cancel()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """From Python 3.12, uvicorn's own waits for every connection to close even when it is forced to exit."""
        draining = asyncio.create_task(super().shutdown(sockets))
        while not (await asyncio.wait([draining], timeout=0.1))[0]:
            if self.force_exit:
                draining.cancel()
                return
        await draining

    async def _exit_on_failure(self) -> None:
        await watch(self._service.pump, self._service.limits)
        await asyncio.sleep(self._service.limits.last_words)
        self.should_exit = self.force_exit = True
