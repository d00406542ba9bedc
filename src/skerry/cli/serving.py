"""`skerry serve`."""

import os
import signal
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

from skerry.api.load_options import LoadOptions
from skerry.cli.options import Source, loads_model, samples
from skerry.progress import note
from skerry.server.limits import Limits

if TYPE_CHECKING:
    from skerry.api.answering.options import GenerationOptions


@loads_model(answers=True)
@samples
def serve(
    model: Source,
    host: Annotated[
        str, Option(metavar="ADDRESS", help="Any address but this machine's loopback needs an API key.")
    ] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = 8000,
    api_key: Annotated[
        str | None, Option(metavar="KEY", envvar="SKERRY_API_KEY", help="What clients must send.")
    ] = None,
    max_queue: Annotated[
        int, Option(min=1, metavar="N", help="Answers that may run or wait. More get HTTP 429.")
    ] = Limits.queue,
    *,
    sampling: "GenerationOptions",
    loading: LoadOptions,
) -> None:
    """Serve OpenAI's and Anthropic's APIs, and a chat page. Sampling options are the defaults for requests."""
    from skerry.api.loading import prepare
    from skerry.server.address import listen, url_of

    with listen(host, port, api_key) as listener:
        prepared = prepare(model, loading)
        prepared.text.require_tokenizer()
        with prepared.start() as loaded:
            from skerry.server.app import Service
            from skerry.server.running import Server

            service = Service(loaded, _name(model), sampling, Limits(queue=max_queue))
            server = Server(service, listener, api_key)
            # uvicorn drains, and then repeats the signal to this handler. The default one would kill the process.
            signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
            note(f"Serving {service.name}, with a context of {loaded.context} tokens, at {url_of(listener)}")
            try:
                server.run()
            finally:
                if service.pump.failure:
                    note(f"Error: {service.pump.failure}")
                    os._exit(1)  # closing the model would wait for a step that may never end


def _name(model: str) -> str:
    """A hub id as it is, and a file or folder without the path to it."""
    name = Path(os.path.normpath(Path(model).absolute())).name if Path(model).expanduser().exists() else model
    return os.fsencode(name).decode(errors="replace").removesuffix(".gguf")
