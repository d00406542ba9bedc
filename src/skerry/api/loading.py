"""`skerry.load`."""

from skerry.api.capacity import check_context, plan_limits
from skerry.api.devices import choose_device
from skerry.api.model import Model
from skerry.api.sources import Source, open_model
from skerry.engine import Engine
from skerry.engine.arguments import check_choice, whole_number
from skerry.text import load_text


def load(
    model: Source,
    *,
    scheme: str | None = None,
    kv: str = "f16",
    context: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    backend: str = "auto",
) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub id, or `org/name-GGUF:Q4_K_M`.

    It runs as it is stored, unless a `scheme` is given: then it is quantized once into the cache and reused from there.
    """
    check_choice("kv", kv, "f16")
    context = None if context is None else whole_number("context", context, 1)
    chosen = choose_device(device, backend, threads)
    opened = open_model(model, scheme)
    if scheme is not None:
        from skerry.quantization import cached_quantization

        check_context(opened.decoder, context)
        opened = open_model(cached_quantization(opened, scheme, chosen.threads))
    limits = plan_limits(opened.decoder, context, chosen.memory)
    text = load_text(opened.checkpoint)
    return Model(Engine(chosen.start(opened.decoder, limits)), text, opened.decoder.vocabulary, chosen)
