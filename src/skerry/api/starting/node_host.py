"""Loading as one node of a cluster does it: the ordinary formats, planner and executors, for a run of blocks."""

from dataclasses import replace
from functools import partial

from skerry.api.placing.capacity import place
from skerry.api.placing.devices import Devices
from skerry.api.placing.footprint import finish_compiling
from skerry.api.placing.usage import keep_usage
from skerry.api.sources import ClusterOptions, Opened
from skerry.api.starting.dumps import Dumps
from skerry.api.starting.reformatting import changed_sizes, format_changes, reformatted
from skerry.backends.hybrid.memory import StagedMemory
from skerry.backends.starting import start
from skerry.cache.folder import CacheFolder
from skerry.cache.layout import KeysAndValues
from skerry.cache.state import RecurrentState
from skerry.cluster.splitting import Node
from skerry.cluster.stage import Room
from skerry.errors import SkerryError
from skerry.executor import CacheMemory, Executor, Limits
from skerry.layers.cache_format import with_cache_format
from skerry.layers.decoder import Decoder, find
from skerry.machine import free_memory, memory_limit
from skerry.planning.placement import Placement
from skerry.weights import Weight

_RAYS_MARGIN = 0.07  # of a machine's memory. Ray kills a worker when less than 5% is free


class NodeHost:
    """A `cluster.stage.Host`."""

    def __init__(self, opened: Opened, cluster: ClusterOptions, node: Node) -> None:
        devices = cluster.devices()
        if cluster.threads is None:
            devices = replace(devices, threads=min(devices.threads, node.cpus))
        self._opened, self._node = replace(opened, device=devices), node
        self._changes = format_changes(opened.stored, opened.scheme, opened.rules)

    def room(self) -> Room:
        hardware = self._devices().suiting(self._opened.stored.decoder).hardware()
        memory = sum(device.memory or 0 for device in (hardware.host, *hardware.accelerators))
        return Room(memory, self._opened.device.threads)

    def plan(self, blocks: range, context: int | None) -> Placement:
        opened, sizes = self._opened, changed_sizes(self._changes)
        decoder = with_cache_format(opened.stored.decoder, opened.kv)
        return place(decoder, opened.stored.checkpoint, self._devices(), opened.rules, context, sizes, blocks)

    def prepare(self, blocks: range, context: int | None) -> Placement:
        opened, self._blocks = self._opened, blocks
        self._checkpoint, decoder = opened.stored.checkpoint, opened.stored.decoder
        if self._changes:
            self._checkpoint, decoder = reformatted(opened, self._changes, find(decoder.layers_of(blocks), Weight))
        self._dumps = Dumps(with_cache_format(decoder, opened.kv), opened.rules)
        devices = self._devices()
        self._placement = place(self._dumps.decoder, self._checkpoint, devices, opened.rules, context, blocks=blocks)
        return self._placement

    def start(self, limits: Limits) -> tuple[Executor, CacheMemory, CacheFolder | None]:
        opened, folder = self._opened, None
        executor, memory = self._launch(limits)
        if opened.persisted_bytes:
            from skerry.api.starting.persistence import open_folder

            folder = open_folder(self._checkpoint, opened, self._placement)
        finish_compiling()
        own = self._dumps.decoder.blocks[self._blocks.start : self._blocks.stop]
        paged, recurrent = ([memory] if find(own, kind) else [] for kind in (KeysAndValues, RecurrentState))
        return self._dumps.numbering(executor), StagedMemory(paged, recurrent), folder

    def _launch(self, limits: Limits) -> tuple[Executor, CacheMemory]:
        """The other stages count on this one's plan, so a GPU that fails its check is an error."""
        decoder, placement, devices = self._dumps.decoder, self._placement, self._opened.device

        def started(model: Decoder) -> tuple[Executor, CacheMemory]:
            return start(model, placement, limits, devices.threads, partial(keep_usage, decoder, self._checkpoint))

        if not devices.automatic or not devices.accelerators or placement.devices[0].is_host:
            return started(decoder)
        from skerry.api.starting.checking import checked

        try:
            within = replace(placement, step_tokens=limits.step_tokens, context=limits.context)
            return checked(started, decoder, self._checkpoint, within, devices.threads)
        except Exception as error:  # a driver or a compiler may raise anything
            raise SkerryError(
                f"{placement.name} failed its check: {type(error).__name__}: {error}. Give --device cpu."
            ) from None

    def _devices(self) -> Devices:
        """Nodes on one machine share what is free."""
        devices, node = self._opened.device, self._node
        free = max(free_memory() - int(_RAYS_MARGIN * memory_limit()), 0) // node.on_machine
        return replace(devices, memory=min(free if devices.memory is None else devices.memory, node.memory or 1 << 62))
