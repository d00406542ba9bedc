"""`skerry.load`."""

from dataclasses import dataclass
from typing import Never

from skerry import models
from skerry.api.capacity import plan_limits
from skerry.api.devices import Device, choose_device
from skerry.api.model import Model
from skerry.api.sources import Source, open_model, open_with_options
from skerry.engine import Engine
from skerry.engine.arguments import byte_size, check_keywords
from skerry.layers.cache_format import with_cache_format
from skerry.text import Text, Tokenizer, load_text


def load(
    model: Source,
    *,
    scheme: str | None = None,
    kv: str = "f16",
    context: int | None = None,
    threads: int | None = None,
    device: str = "auto",
    backend: str = "auto",
    chat_template: Source | None = None,
    prefix_cache: int | str | None = None,
    persist_cache: int | str | None = None,
    **unknown: Never,
) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub id, or `org/name-GGUF:Q4_K_M`.

    It runs as it is stored, unless a `scheme` is given: then it is quantized once into the cache and reused from there.
    `chat_template` is a Jinja file to use in place of the model's own.
    `prefix_cache` bounds the memory that is kept for later prompts, and `persist_cache` the disk that they may also be
    kept on, for later processes. Each is a size, such as "8GiB".
    """
    check_keywords(unknown, list(load.__kwdefaults__ or ()))
    return prepare(
        model,
        scheme,
        kv,
        context,
        threads,
        device,
        backend,
        chat_template,
        prefix_cache=prefix_cache,
        persist_cache=persist_cache,
    ).start()


@dataclass(frozen=True)
class Prepared:
    """A model before the slow part of loading, so that a request can be checked against it first."""

    stored: models.Model
    text: Text
    scheme: str | None
    asked_context: int | None
    device: Device
    kv: str
    prefix_bytes: int | None
    persisted_bytes: int

    @property
    def context(self) -> int:
        """At most: memory may hold less."""
        return self.asked_context or self.stored.decoder.context

    @property
    def vocabulary(self) -> int:
        return self.stored.decoder.vocabulary

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.require_tokenizer()

    def start(self) -> Model:
        model, folder = self.stored, None
        if self.scheme is not None:
            from skerry.quantization import cached_quantization

            model = open_model(cached_quantization(self.stored, self.scheme, self.device.threads))
        decoder = with_cache_format(model.decoder, self.kv)
        backend = "torch" if self.device.backend == "torch" else "auto"
        device = choose_device(self.device.name, backend, self.device.threads)  # another model may have taken memory
        limits = plan_limits(decoder, self.asked_context, device.memory, self.prefix_bytes)
        if self.persisted_bytes:
            from skerry.api.persistence import open_folder

            folder = open_folder(model.checkpoint, self.kv, device, self.persisted_bytes)
        return Model(Engine(*device.start(decoder, limits), folder), self.text, self.vocabulary, device)


def prepare(
    model: Source,
    scheme: str | None,
    kv: str,
    context: int | None,
    threads: int | None,
    device: str,
    backend: str,
    chat_template: Source | None = None,
    *,
    prefix_cache: int | str | None = None,
    persist_cache: int | str | None = None,
) -> Prepared:
    prefix_bytes = None if prefix_cache is None else byte_size("prefix_cache", prefix_cache)
    persisted_bytes = 0 if persist_cache is None else byte_size("persist_cache", persist_cache)
    stored, context, chosen = open_with_options(model, scheme, kv, context, threads, device, backend)
    text = load_text(stored.checkpoint).with_template(chat_template)
    return Prepared(stored, text, scheme, context, chosen, kv.lower(), prefix_bytes, persisted_bytes)
