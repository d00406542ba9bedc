"""`skerry.load`."""

from dataclasses import dataclass

from skerry.api.load_options import LoadOptions, Source, spread
from skerry.api.model import Model
from skerry.api.placing.capacity import place
from skerry.api.placing.footprint import finish_compiling
from skerry.api.sources import Opened, open_with_options, warn_of
from skerry.api.starting.dumps import Dumps
from skerry.api.starting.launching import launch
from skerry.api.starting.reformatting import changed_sizes, format_changes, reformatted
from skerry.engine import Engine
from skerry.engine.speculation.cost import StepCost
from skerry.executor import TakesDrafts
from skerry.layers.cache_format import with_cache_format
from skerry.planning.placement import plan_limits
from skerry.progress import note, size_text
from skerry.text import Text, Tokenizer, load_text


@spread(LoadOptions)
def load(model: Source, options: LoadOptions) -> Model:
    """Load a GGUF file, a Hugging Face folder, a hub id, or `org/name-GGUF:Q4_K_M`.

    It runs as it is stored, unless a `scheme` is given: then it is quantized once into the cache and reused from there.
    `rules` is a YAML file of formats, devices and dumps, and `map_device` renames its devices, as in {"npu": "cpu"}.
    `chat_template` is a Jinja file to use in place of the model's own.
    `memory` bounds the RAM in all, `prefix_cache` the part that is kept for later prompts, and `persist_cache` the disk
    that they may also be kept on, for later processes. Each is a size, such as "8GiB".
    `cluster` is the address of a Ray cluster, over whose nodes the layers are split.
    `speculate=False` computes one token of an answer in each step, and changes no answer.
    """
    return prepare(model, options).start()


@dataclass(frozen=True)
class Prepared:
    """A model before the slow part of loading, so that a request can be checked against it first."""

    opened: Opened
    text: Text

    @property
    def context(self) -> int:
        """At most: memory may hold less."""
        return self.opened.asked_context or self.opened.stored.decoder.context

    @property
    def vocabulary(self) -> int:
        return self.opened.stored.decoder.vocabulary

    @property
    def tokenizer(self) -> Tokenizer:
        return self.text.require_tokenizer()

    def start(self) -> Model:
        opened = self.opened
        if opened.cluster:
            from skerry.api.starting.clustering import start_on_cluster

            return start_on_cluster(opened, opened.cluster, self.text)
        rules, threads, folder = opened.rules, opened.device.threads, None
        checkpoint, decoder = opened.stored.checkpoint, opened.stored.decoder
        if changes := format_changes(opened.stored, opened.scheme, rules):
            planned = with_cache_format(decoder, opened.kv)  # what cannot run is refused before the slow part
            plan_limits(place(planned, checkpoint, opened.device, rules, opened.asked_context, changed_sizes(changes)))
            checkpoint, decoder = reformatted(opened, changes)
        dumps = Dumps(with_cache_format(decoder, opened.kv), rules)
        placement, executor, memory = launch(dumps.decoder, checkpoint, opened)
        if opened.persisted_bytes:
            from skerry.api.starting.persistence import open_folder

            folder = open_folder(checkpoint, opened, placement)
        if placement.pool_bytes and opened.device.memory is None:
            note(
                f"The model does not fit in the {size_text(placement.shares[-1].device.memory or 0)} of RAM that is "
                "free, so its experts are read from the file as needed, which is slower. --memory sets another budget."
            )
        if opened.device.memory or placement.pool_bytes:
            finish_compiling()
        numbered, drafting = dumps.numbering(executor), None
        if opened.speculate and numbered is executor and isinstance(executor, TakesDrafts):  # dumps show no guesses
            drafting = StepCost(dumps.decoder, placement.pool_bytes)
        return Model(Engine(numbered, memory, folder, drafting), self.text, self.vocabulary, placement, threads)


def prepare(model: Source, options: LoadOptions) -> Prepared:
    opened = open_with_options(model, options)
    warn_of(opened.remarks)
    return Prepared(opened, load_text(opened.stored.checkpoint).with_template(options.chat_template))
